/* The matrix products of a training step: c = a @ b. This is no general BLAS.
 *
 * Each output adds up its terms in an order that depends only on the whole product's shape and
 * memory order. So it has the same bits whichever thread computes it, as part of whichever block,
 * on any instruction set with fused multiply-add. */
#ifndef FDL_PRODUCT_H
#define FDL_PRODUCT_H

#include <stdbool.h>
#include <stddef.h>

enum {
    /* A block that starts at a multiple of this many rows has no partial tiles before its end. */
    FDL_TILE_ROWS = 6,
    /* With more rows and more columns than this, memory order does not change the result. */
    FDL_MAX_DOT_SIDE = 20,
    /* Rows that are a multiple of this many bytes apart compete for the same few cache sets. */
    FDL_COLLIDING_STRIDE = 2048,
    /* The working memory of one call, which must start on a cache line. */
    FDL_PRODUCT_SCRATCH_BYTES = 704 << 10,
};

/* From `first` up to, but not including, `end`. */
typedef struct {
    size_t first, end;
} fdl_range;

/* Strides count values, and one of the two is 1. */
typedef struct {
    char *data;
    size_t row_stride, column_stride;
} fdl_matrix;

static inline fdl_matrix fdl_transposed(fdl_matrix matrix) {
    return (fdl_matrix){matrix.data, matrix.column_stride, matrix.row_stride};
}

/* How a and b are rounded before they are multiplied. Sums are always in the full precision.
 * Only float32 can be rounded. */
typedef enum {
    FDL_FULL_PRECISION,
    FDL_BFLOAT16_EMULATED, /* Rounded to bfloat16, and multiplied as float32. */
    FDL_BFLOAT16_PAIRS,    /* The same by AVX512-BF16's instructions, two terms at a time. */
} fdl_operand_format;

/* Takes a finished part of c while it is in the L1 cache. `values` starts at that part. */
typedef void (*fdl_consumer)(void *context, fdl_matrix values, fdl_range rows, fdl_range columns);

typedef struct {
    size_t rows, columns, depth; /* a is rows x depth, and b is depth x columns. None is 0. */
    fdl_matrix a, b, c;          /* The column stride of c is 1. */
    fdl_operand_format format;
    /* Optional. It gets each part of the result once, and c is then only working memory. */
    fdl_consumer consume;
    /* Optional. It is called before each tile of a part that is then consumed. A tile's arithmetic
     * hides the wait for a few dozen cache lines, so this is the time to prefetch. */
    void (*before_tile)(void *context, size_t outputs);
    void *context;
} fdl_product;

typedef struct {
    /* Computes one block of c. */
    void (*multiply)(const fdl_product *product, fdl_range rows, fdl_range columns, char *scratch);
} fdl_product_loops;

#endif
