/* Runs jobs on another library's OpenMP threads, which would otherwise spin on the cores that our
 * pool needs. We link no OpenMP runtime: the caller finds these functions in the one it has. */
#ifndef FDL_TEAM_H
#define FDL_TEAM_H

#include "threads/pool.h"

typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*team_size)(void);
    int threads; /* 0 for no team. */
} fdl_team;

/* Makes the calling thread's jobs run on `team`, until it borrows one of 0 threads. */
void fdl_borrow_team(fdl_team team);

/* As fdl_parallel, on the team if the caller has borrowed one. */
void fdl_run(fdl_task task, void *context, size_t chunks, size_t traffic, bool backwards);

/* The most threads that fdl_run would use. */
int fdl_run_width(void);

#endif
