/* Runs many jobs on the pool from several callers, for ThreadSanitizer to watch. Chunks write plain
 * memory, so any missing ordering between a caller and a worker is a reported race. */
#include <assert.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "threads/pool.h"

enum { CALLERS = 3, JOBS = 4000, MAX_CHUNKS = 40, LARGE = 1 << 30 };

typedef struct {
    int runs[MAX_CHUNKS];
    int rounding;
    bool nests;
} counting_job;

static void run_job(unsigned *seed, bool nests);

static void count(void *context, size_t chunk) {
    counting_job *job = context;
    volatile float one = 1, tiny = 1e-20f;
    assert((one + tiny > 1) == (job->rounding == FE_UPWARD));
    for (volatile int spin = 0; spin < 300; spin++)
        ;
    if (job->nests)
        run_job(&(unsigned){chunk}, false);
    job->runs[chunk]++;
}

static void run_job(unsigned *seed, bool nests) {
    counting_job job = {.rounding = rand_r(seed) % 2 ? FE_UPWARD : FE_TONEAREST, .nests = nests};
    size_t chunks = rand_r(seed) % MAX_CHUNKS;
    fenv_t environment;
    fegetenv(&environment);
    fesetround(job.rounding);
    fdl_run_on_pool(&(fdl_job){.task = count,
                               .context = &job,
                               .chunks = chunks,
                               .traffic = LARGE,
                               .backwards = rand_r(seed) % 2});
    fesetenv(&environment);
    for (size_t chunk = 0; chunk < MAX_CHUNKS; chunk++)
        assert(job.runs[chunk] == (chunk < chunks));
}

static void *call(void *argument) {
    unsigned seed = (unsigned)(size_t)argument;
    for (int job = 0; job < JOBS; job++) {
        if (job % 50 == 0)
            fdl_set_threads(2 + rand_r(&seed) % 5);
        if (job % 20 == 0) /* Lets the workers fall asleep. */
            usleep(300);
        run_job(&seed, job % 100 == 0);
    }
    return NULL;
}

static void call_until_helped(void) {
    size_t before = fdl_helped_chunks();
    for (size_t round = 0; fdl_helped_chunks() - before < 2000; round++)
        call((void *)round);
}

int main(void) {
    alarm(300);
    call_until_helped();
    pthread_t callers[CALLERS];
    for (size_t k = 0; k < CALLERS; k++)
        pthread_create(&callers[k], NULL, call, (void *)k);
    for (size_t k = 0; k < CALLERS; k++)
        pthread_join(callers[k], NULL);
    printf("workers ran %zu chunks\n", fdl_helped_chunks());
}
