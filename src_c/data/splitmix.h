/* SplitMix64 (Steele, Lea and Flood, 2014): word k of a stream is mix(state + k * GOLDEN). */
#ifndef FDL_SPLITMIX_H
#define FDL_SPLITMIX_H

#include <stdint.h>

#define FDL_GOLDEN UINT64_C(0x9E3779B97F4A7C15)

static inline uint64_t fdl_mix(uint64_t word) {
    word = (word ^ word >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    word = (word ^ word >> 27) * UINT64_C(0x94D049BB133111EB);
    return word ^ word >> 31;
}

#endif
