/* Reads a batch of a data set where it lies: dense rows of any real type, or a CSR matrix. */
#ifndef FDL_INPUTS_H
#define FDL_INPUTS_H

#include <stdint.h>

#include "dense/product.h"

/* Which rows of the data set make up a batch. */
typedef struct {
    const int64_t *rows; /* NULL for consecutive rows, from `first_row` on. */
    size_t first_row, size;
} fdl_batch;

static inline size_t fdl_row_of(fdl_batch batch, size_t example) {
    return batch.rows ? (size_t)batch.rows[example] : batch.first_row + example;
}

typedef enum {
    FDL_UINT8, /* Booleans too. */
    FDL_UINT16,
    FDL_UINT32,
    FDL_UINT64,
    FDL_INT8,
    FDL_INT16,
    FDL_INT32,
    FDL_INT64,
    FDL_HALF,
    FDL_SINGLE,
    FDL_DOUBLE,
    FDL_LONG_DOUBLE,
} fdl_number_type;

typedef struct {
    const char *data;                    /* At any address. */
    ptrdiff_t row_stride, column_stride; /* In bytes. */
    size_t columns;
    fdl_number_type type;
    bool byte_swapped;
    /* Each value becomes (value - mean) * scale, worked out in float64. NULL leaves it as it is. */
    const double *mean, *scale;
} fdl_dense_rows;

static inline bool fdl_is_column_major(const fdl_dense_rows *data) {
    return data->row_stride > 0 && data->row_stride < data->column_stride && data->columns > 1;
}

/* A row's columns may be in any order, and may repeat. */
typedef struct {
    const char *values;     /* NULL if the data set is dense. */
    ptrdiff_t value_stride; /* In bytes. */
    fdl_number_type type;
    bool byte_swapped;
    const char *columns, *row_starts;
    bool wide_indices; /* int64, or else int32. */
} fdl_sparse_rows;

typedef struct {
    /* Gathers, converts and standardizes some examples into those rows of `to`, which has a row per
     * example. Only consecutive rows may go to a column-major `to`. Returns their sum of squares.
     */
    double (*gather)(const fdl_dense_rows *from, fdl_batch batch, fdl_range examples,
                     fdl_matrix to);

    /* The first layer's two products with a sparse batch. `weights` and `gradient` have a row per
     * unit and a column per input. `products` and `product_gradients` are unit-major. */

    /* Returns the sum of the squares of the batch's values. */
    double (*sparse_forward)(const fdl_sparse_rows *from, fdl_batch batch, fdl_matrix weights,
                             fdl_range units, fdl_matrix products);
    /* Adds to a block of `gradient`. */
    void (*sparse_gradient)(const fdl_sparse_rows *from, fdl_batch batch,
                            fdl_matrix product_gradients, fdl_range units, fdl_range inputs,
                            fdl_matrix gradient);
} fdl_input_loops;

#endif
