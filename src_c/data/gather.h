/* Copies the rows that a list of indices names. Rows are bytes: the dtype plays no part. */
#ifndef FDL_GATHER_H
#define FDL_GATHER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A row is `cells` pieces of `cell_bytes` each. Strides are in bytes. */
typedef struct {
    size_t source_rows; /* At least 1. */
    ptrdiff_t source_stride, target_stride;
    size_t cells, cell_bytes;
    ptrdiff_t source_cell_stride, target_cell_stride;
    bool prefetching; /* The source is too large for the core's own caches. */
    bool streaming;   /* The target is too large to stay in cache. */
} fdl_rows;

typedef struct {
    /* Copies the rows of the first `count` indices, and may prefetch those up to `readable`.
     * Negative indices count from the end. */
    void (*gather)(const fdl_rows *rows, char *target, const char *source, const int64_t *indices,
                   size_t count, size_t readable);
    /* Whether every index is from -rows to rows - 1. */
    bool (*in_range)(const int64_t *indices, size_t count, size_t rows);
} fdl_gather_loops;

#endif
