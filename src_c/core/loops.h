/* The serial inner loops, as tables of functions: one table per ISA and precision.
 * Loops check nothing. Pointers to values are aligned to the value's size. */
#ifndef FDL_LOOPS_H
#define FDL_LOOPS_H

#include "core/tile.h"
#include "data/gather.h"
#include "dense/activations.h"
#include "init/draw.h"
#include "norm/batchnorm.h"
#include "optim/optim.h"

enum { FDL_FLOAT32, FDL_FLOAT64 };

typedef struct {
    const char *name;
    const int *vector_bytes; /* Lets a test prove which instruction set the loops were built for. */
    const fdl_optim_loops *optim[2];
    const fdl_batchnorm_loops *batchnorm[2];
    const fdl_feature_loops *features[2];
    const fdl_dense_loops *dense[2];
    const fdl_draw_loops *draw[2];
    const fdl_tile_loops *tile[2];
    const fdl_gather_loops *gather;
} fdl_isa;

/* The ISAs that this CPU runs, from the narrowest at 0; NULL past the widest. */
const fdl_isa *fdl_supported_isa(int index);

/* Each topic's Cython declares only its own table, and reaches it through one of these. */
static inline const fdl_optim_loops *fdl_optim_loops_of(const fdl_isa *isa, int precision) {
    return isa->optim[precision];
}

static inline const fdl_batchnorm_loops *fdl_batchnorm_loops_of(const fdl_isa *isa, int precision) {
    return isa->batchnorm[precision];
}

static inline const fdl_feature_loops *fdl_feature_loops_of(const fdl_isa *isa, int precision) {
    return isa->features[precision];
}

static inline const fdl_dense_loops *fdl_dense_loops_of(const fdl_isa *isa, int precision) {
    return isa->dense[precision];
}

static inline const fdl_draw_loops *fdl_draw_loops_of(const fdl_isa *isa, int precision) {
    return isa->draw[precision];
}

static inline const fdl_tile_loops *fdl_tile_loops_of(const fdl_isa *isa, int precision) {
    return isa->tile[precision];
}

static inline const fdl_gather_loops *fdl_gather_loops_of(const fdl_isa *isa) {
    return isa->gather;
}

#endif
