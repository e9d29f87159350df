/* Runs jobs on another library's team of OpenMP threads, in place of the pool. Those threads spin
 * between that library's operations, so the pool's workers would get no core. */
#ifndef FDL_TEAM_H
#define FDL_TEAM_H

#include "threads/openmp.h"
#include "threads/pool.h"

/* Finds the OpenMP runtime that the loaded library at `path` calls. Returns false if it has none.
 * Two threads must not call this at once. */
bool fdl_find_team(const char *path, fdl_openmp *openmp);

/* Between these two calls, the calling thread's jobs run on a team of `threads` threads. They stay
 * on the pool if the team may have been lost in a fork. */
void fdl_borrow_team(const fdl_openmp *openmp, int threads);
void fdl_return_team(void);

/* Runs a job on the team if this thread has borrowed one, and otherwise on the pool. */
void fdl_run(const fdl_job *job);

/* The most threads that fdl_run would use. */
int fdl_available_threads(void);

#endif
