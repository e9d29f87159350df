/* A small thread pool that shares its cores politely with a BLAS. */
#ifndef FDL_POOL_H
#define FDL_POOL_H

#include <stdbool.h>
#include <stddef.h>

#define FDL_MAX_THREADS 256

typedef void (*fdl_task)(void *context, size_t chunk);

/* Calls task(context, chunk) once for each chunk below `chunks`, in any order and on any threads,
 * and returns when all are done. Chunks should cost about the same; `bytes` is the memory traffic
 * of all together. With `backwards`, each thread starts where it ended in a like job before, which
 * its cache still holds. Any thread may call this at any time, a task included. */
void fdl_parallel(fdl_task task, void *context, size_t chunks, size_t bytes, bool backwards);

/* How many of the available threads a job has enough work for. */
int fdl_useful_threads(int available, size_t chunks, size_t bytes);

/* The most threads on one job, the caller included, held to 1 to FDL_MAX_THREADS. Exported for
 * threadpoolctl, which finds libraries by their symbols. */
__attribute__((visibility("default"))) void fdl_set_threads(int count);
__attribute__((visibility("default"))) int fdl_get_threads(void);

/* How many chunks have run on a worker rather than on their caller. */
size_t fdl_helped_chunks(void);

#endif
