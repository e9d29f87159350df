/* Random weights. Uniform value k comes from word k + 1 of a SplitMix64 stream. A pair of normal
 * values comes from the two words that the uniform values at those positions would use. So any
 * range of values can be drawn without drawing those before it. */
#ifndef FDL_DRAW_H
#define FDL_DRAW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *values;
    uint64_t state;
    double deviation; /* The standard deviation. The mean is 0. */
    bool normal;      /* The distribution is normal if true, and uniform if false. */
} fdl_draw;

typedef struct {
    /* Fills the values from `first` to `end` - 1. `first` must be even. */
    void (*fill)(const fdl_draw *job, size_t first, size_t end);
} fdl_draw_loops;

#endif
