#include "threads/team.h"

#include "platform/cpu.h"

static _Thread_local fdl_team borrowed;

typedef struct {
    fdl_team team;
    fdl_request wanted;
    uint64_t float_mode;
} team_job;

/* Fixed shares, as the lender's own loops have, so that each thread meets the data it left. */
static void run_share(void *data) {
    const team_job *job = data;
    size_t number = (size_t)job->team.thread_number(), size = (size_t)job->team.team_size();
    fdl_team outer = borrowed;
    uint64_t own_mode = cpu_float_mode();
    borrowed.threads = 1; /* A task's own jobs run alone. */
    cpu_set_float_mode(job->float_mode);
    size_t chunks = job->wanted.chunks;
    fdl_run_range(job->wanted, chunks * number / size, chunks * (number + 1) / size);
    cpu_set_float_mode(own_mode);
    borrowed = outer;
}

void fdl_borrow_team(fdl_team team) {
    borrowed = team;
}

void fdl_run(fdl_task task, void *context, size_t chunks, size_t traffic, bool backwards) {
    if (!borrowed.threads) {
        fdl_parallel(task, context, chunks, traffic, backwards);
        return;
    }
    team_job job = {borrowed, {task, context, chunks, backwards}, cpu_float_mode()};
    if (fdl_useful_threads(borrowed.threads, chunks, traffic) < 2)
        fdl_run_range(job.wanted, 0, chunks);
    else /* Always the whole team: OpenMP would end and restart the threads that are left out. */
        borrowed.parallel(run_share, &job, (unsigned)borrowed.threads, 0);
}

int fdl_run_width(void) {
    return borrowed.threads ? borrowed.threads : fdl_get_threads();
}
