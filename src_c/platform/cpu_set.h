/* A set of CPU numbers, in the same form on every system. */
#ifndef FDL_CPU_SET_H
#define FDL_CPU_SET_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { FDL_MAX_CPUS = 1024, FDL_CPU_SET_WORDS = FDL_MAX_CPUS / 64 };

/* CPU n is bit n % 64 of word n / 64. */
typedef struct {
    uint64_t words[FDL_CPU_SET_WORDS];
} fdl_cpu_set;

/* Adding and removing ignore a number that no CPU can have, such as -1 for "unknown". */
static inline void fdl_cpu_set_add(fdl_cpu_set *set, int cpu) {
    if (cpu >= 0 && cpu < FDL_MAX_CPUS)
        set->words[cpu / 64] |= UINT64_C(1) << cpu % 64;
}

static inline void fdl_cpu_set_remove(fdl_cpu_set *set, int cpu) {
    if (cpu >= 0 && cpu < FDL_MAX_CPUS)
        set->words[cpu / 64] &= ~(UINT64_C(1) << cpu % 64);
}

static inline int fdl_cpu_set_count(const fdl_cpu_set *set) {
    int count = 0;
    for (int word = 0; word < FDL_CPU_SET_WORDS; word++)
        count += __builtin_popcountll(set->words[word]);
    return count;
}

static inline bool fdl_cpu_set_equal(const fdl_cpu_set *a, const fdl_cpu_set *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

#endif
