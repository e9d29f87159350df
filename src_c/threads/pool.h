/* A small thread pool that shares its cores politely with a BLAS. */
#ifndef FDL_POOL_H
#define FDL_POOL_H

#include <stdbool.h>
#include <stddef.h>

#define FDL_MAX_THREADS 256

typedef void (*fdl_task)(void *context, size_t chunk);

typedef struct {
    fdl_task task;
    void *context;
    size_t chunks;
    bool backwards;
} fdl_request;

/* Runs some of a job's chunks on this thread. */
static inline void fdl_run_range(fdl_request job, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        job.task(job.context, job.backwards ? first + end - 1 - i : i);
}

/* Calls task(context, chunk) once for each chunk below `chunks`, in any order and on any threads,
 * and returns when all are done. Chunks should cost about the same; `traffic` is the bytes that
 * all together move. With `backwards`, each thread starts where it ended in a like job before,
 * which its cache still holds. Any thread may call this at any time, a task included. */
void fdl_parallel(fdl_task task, void *context, size_t chunks, size_t traffic, bool backwards);

/* How many of the available threads a job has enough work for. */
int fdl_useful_threads(int available, size_t chunks, size_t traffic);

/* The most threads on one job, the caller included, held to 1 to FDL_MAX_THREADS. Exported for
 * threadpoolctl, which finds libraries by their symbols. */
__attribute__((visibility("default"))) void fdl_set_threads(int count);
__attribute__((visibility("default"))) int fdl_get_threads(void);

/* How many chunks have run on a worker rather than on their caller. */
size_t fdl_helped_chunks(void);

#endif
