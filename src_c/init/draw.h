/* Random weights. Value k comes from word k + 1 of a SplitMix64 stream, and a normal one from its
 * neighbour's word too, so any stretch can be drawn without those before it. */
#ifndef FDL_DRAW_H
#define FDL_DRAW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *values;
    uint64_t state;
    double deviation;
    bool normal; /* Or else uniform. */
} fdl_draw;

typedef struct {
    /* Fills values `first`, which is even, to `end` - 1. */
    void (*fill)(const fdl_draw *job, size_t first, size_t end);
} fdl_draw_loops;

#endif
