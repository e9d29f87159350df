/* The process's thread pool. It backs off when other threads, such as a BLAS's, need the cores. */
#ifndef FDL_POOL_H
#define FDL_POOL_H

#include <stdbool.h>
#include <stddef.h>

#include "platform/os.h"

#define FDL_MAX_THREADS 256

typedef void (*fdl_task)(void *context, size_t chunk);

/* A job calls task(context, chunk) once for each chunk below `chunks`, in any order and on any
 * threads. Its chunks should cost about the same. */
typedef struct {
    fdl_task task;
    void *context;
    size_t chunks;
    /* The bytes that all chunks together read and write, as a measure of the job's cost. */
    size_t traffic;
    /* Each thread takes its chunks from last to first. After a forward job on the same arrays, it
     * then starts with the data that is still in its cache. */
    bool backwards;
} fdl_job;

/* Runs the chunks from `first` to `end` - 1 on this thread. The job is passed by value so that it
 * stays in registers. */
static inline void fdl_run_chunks(fdl_job job, size_t first, size_t end) {
    for (size_t i = first; i < end; i++)
        job.task(job.context, job.backwards ? first + end - 1 - i : i);
}

/* Runs a job, with the workers' help if that pays, and returns when it is done. Any thread may call
 * this at any time, even from within a task. */
void fdl_run_on_pool(const fdl_job *job);

/* How many of the available threads a job has enough work for. */
int fdl_useful_threads(const fdl_job *job, int available);

/* The most threads on one job, the caller included. A count is clamped to between 1 and
 * FDL_MAX_THREADS. These are exported because threadpoolctl finds libraries by their symbols. */
FDL_EXPORT void fdl_set_threads(int count);
FDL_EXPORT int fdl_get_threads(void);

/* How many chunks have run on a worker rather than on their caller. */
size_t fdl_helped_chunks(void);

#endif
