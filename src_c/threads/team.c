#include "threads/team.h"

#include <stdlib.h>

#include "platform/cpu.h"

typedef struct {
    const fdl_openmp *openmp;
    int threads; /* 0 if no team is borrowed. */
} team;

static _Thread_local team borrowed;

/* Fork
 *
 * A forked child has none of its parent's threads. LLVM's and Intel's runtimes start new ones, but
 * GNU's waits forever for the old ones. We run jobs on the team that are too small for its owner to
 * have used it, so we would make programs hang that work without us. Therefore we have GNU's
 * runtime end the forking thread's idle team just before a fork. Parent and child each start a new
 * team when they next need one.
 *
 * KMP_INIT_AT_FORK, which scikit-learn sets, keeps the other two runtimes from starting new
 * threads. They cannot end an idle team safely, so a child then runs our jobs on the pool. */

enum { OMP_PAUSE_SOFT = 1 };

static fdl_openmp gnu_runtime;
static _Thread_local bool ended_before_fork;
/* The team may consist of threads that this process does not have, so the pool runs all jobs. */
static bool team_is_lost;

static void end_team_before_fork(void) {
    ended_before_fork = !team_is_lost && gnu_runtime.pause_resource_all &&
                        gnu_runtime.pause_resource_all(OMP_PAUSE_SOFT) == 0;
}

static void check_team_in_child(void) {
    team_is_lost = !ended_before_fork;
}

static void guard_against_fork(const fdl_openmp *openmp) {
    if (gnu_runtime.parallel)
        return;
    gnu_runtime = *openmp;
    /* No hook of ours ran if the fork came before this call. */
    team_is_lost = fdl_os_inherited_through_fork((const void *)openmp->parallel);
    fdl_os_on_fork(end_team_before_fork, check_team_in_child);
}

/* Borrowing */

bool fdl_find_team(const char *path, fdl_openmp *openmp) {
    fdl_library *runtime = fdl_os_library_providing("GOMP_parallel", path);
    if (!runtime)
        return false;
    *openmp = fdl_openmp_functions(runtime);
    if (!openmp->parallel || !openmp->get_thread_num || !openmp->get_num_threads)
        return false;
    if (openmp->is_gnu)
        guard_against_fork(openmp);
    else if (getenv("KMP_INIT_AT_FORK"))
        fdl_os_on_fork(NULL, check_team_in_child);
    return true;
}

void fdl_borrow_team(const fdl_openmp *openmp, int threads) {
    /* With one thread the team is never started, and the owner's limit is worth keeping. */
    if (!team_is_lost || threads == 1)
        borrowed = (team){openmp, threads};
}

void fdl_return_team(void) {
    borrowed.threads = 0;
}

/* Running jobs */

typedef struct {
    const fdl_openmp *openmp;
    fdl_job job;
    uint64_t float_mode;
} team_job;

/* Each thread takes a fixed share, as in the owner's loops, so its data is often in its cache. */
static void run_share(void *data) {
    const team_job *shared = data;
    size_t index = (size_t)shared->openmp->get_thread_num();
    size_t threads = (size_t)shared->openmp->get_num_threads();
    size_t chunks = shared->job.chunks;

    int own_threads = borrowed.threads;
    uint64_t own_float_mode = cpu_float_mode();
    borrowed.threads = 1; /* A job that a task starts runs on that task's thread. */
    cpu_set_float_mode(shared->float_mode);
    fdl_run_chunks(shared->job, chunks * index / threads, chunks * (index + 1) / threads);
    cpu_set_float_mode(own_float_mode);
    borrowed.threads = own_threads;
}

void fdl_run(const fdl_job *job) {
    if (!borrowed.threads) {
        fdl_run_on_pool(job);
    } else if (fdl_useful_threads(job, borrowed.threads) < 2) {
        fdl_run_chunks(*job, 0, job->chunks);
    } else {
        /* Always use the whole team: OpenMP would end the threads left out, and restart them. */
        team_job shared = {borrowed.openmp, *job, cpu_float_mode()};
        borrowed.openmp->parallel(run_share, &shared, (unsigned)borrowed.threads, 0);
    }
}

int fdl_available_threads(void) {
    return borrowed.threads ? borrowed.threads : fdl_get_threads();
}
