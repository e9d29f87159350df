/* Which CPUs the pool may use.
 *
 * Normally those are the calling thread's affinity mask. But under OMP_PROC_BIND and its relatives,
 * an OpenMP runtime pins the main thread to one of its places, and new threads inherit that mask.
 * The mask then says where one thread belongs, not where the process may run. So a thread whose
 * mask is exactly the place that OpenMP gave it may use all of OpenMP's places. OpenMP chose them
 * from the mask that it found at its start, so `taskset` and cpusets still hold. */
#ifndef FDL_AFFINITY_H
#define FDL_AFFINITY_H

#include "platform/cpu_set.h"

/* The CPUs that the pool may use for a call from this thread, whose affinity mask is `own`. */
fdl_cpu_set fdl_usable_cpus(const fdl_cpu_set *own);

/* The number of those CPUs. On a system without affinity, it counts all of the machine's CPUs. */
int fdl_usable_cpu_count(void);

#endif
