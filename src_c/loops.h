/* The serial inner loops, as tables of functions: one table per ISA and precision.
 * Loops check nothing. Pointers to values are aligned to the value's size. */
#ifndef FDL_LOOPS_H
#define FDL_LOOPS_H

#include "data/gather.h"
#include "dense/activations.h"
#include "init/draw.h"
#include "norm/batchnorm.h"
#include "optim/optim.h"
#include "optim/tile.h"

enum { FDL_FLOAT32, FDL_FLOAT64 };

typedef struct {
    const char *name;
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

#endif
