/* The serial inner loops. Each file of loops is compiled once per instruction set (ISA) and
 * precision, and defines one table of functions under the name FDL_TABLE.
 *
 * Loops check nothing. A pointer to values must be aligned to the size of one value, unless the
 * loop's header says otherwise. */
#ifndef FDL_LOOPS_H
#define FDL_LOOPS_H

#include "core/tile.h"
#include "data/gather.h"
#include "dense/inputs.h"
#include "dense/layer.h"
#include "dense/loss.h"
#include "dense/product.h"
#include "init/draw.h"
#include "norm/batchnorm.h"
#include "optim/optim.h"

/* Every file of loops, with the type of its table. To add a file, include its header above and add
 * a line here: setup.py and dispatch.c both read this list. A TYPED file is compiled for float32
 * and for float64. An UNTYPED file only moves bytes, and is compiled once per ISA. */
/* clang-format off */
#define FDL_LOOP_FILES(TYPED, UNTYPED, isa)                                                        \
    TYPED(isa, fdl_tile_loops, "core/tile.c")                                                      \
    UNTYPED(isa, fdl_gather_loops, "data/gather.c")                                                \
    TYPED(isa, fdl_input_loops, "dense/inputs.c")                                                  \
    TYPED(isa, fdl_layer_loops, "dense/layer.c")                                                   \
    TYPED(isa, fdl_loss_loops, "dense/loss.c")                                                     \
    TYPED(isa, fdl_product_loops, "dense/product.c")                                               \
    TYPED(isa, fdl_draw_loops, "init/draw.c")                                                      \
    TYPED(isa, fdl_batchnorm_loops, "norm/batchnorm.c")                                            \
    TYPED(isa, fdl_feature_loops, "norm/feature_math.c")                                           \
    TYPED(isa, fdl_optim_loops, "optim/optim.c")
/* clang-format on */

enum { FDL_FLOAT32, FDL_FLOAT64, FDL_PRECISIONS };

#define FDL_TYPED_FIELD(isa, type, file) const type *type##_tables[FDL_PRECISIONS];
#define FDL_UNTYPED_FIELD(isa, type, file) const type *type##_table;

/* All the tables of one instruction set. */
typedef struct {
    const char *name;
    unsigned required_features; /* From platform/cpu_features.h. */
    const int *vector_bytes;    /* The vector width that the loops were compiled for. */
    FDL_LOOP_FILES(FDL_TYPED_FIELD, FDL_UNTYPED_FIELD, )
} fdl_isa;

/* The ISAs that a CPU with these features runs. The narrowest has index 0, and an index past the
 * widest gives NULL. */
const fdl_isa *fdl_supported_isa(unsigned cpu_features, int index);

/* Defines a function that fetches each table, named after the table's type. For example:
 *     fdl_optim_loops_of(isa, FDL_FLOAT32)
 *     fdl_gather_loops_of(isa)
 * With these, a topic's Cython needs to declare only its own table. */
#define FDL_TYPED_GETTER(unused, type, file)                                                       \
    static inline const type *type##_of(const fdl_isa *isa, int precision) {                       \
        return isa->type##_tables[precision];                                                      \
    }
#define FDL_UNTYPED_GETTER(unused, type, file)                                                     \
    static inline const type *type##_of(const fdl_isa *isa) {                                      \
        return isa->type##_table;                                                                  \
    }
FDL_LOOP_FILES(FDL_TYPED_GETTER, FDL_UNTYPED_GETTER, )

#endif
