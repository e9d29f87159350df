/* Copies between a small packed buffer and an array of any strides, so that the other loops need
 * to know only contiguous values of one precision. */
#ifndef FDL_TILE_H
#define FDL_TILE_H

#include <stddef.h>

/* Tiles of all operands fit in the first two caches together. */
enum { FDL_TILE_BYTES = 16384 };

typedef struct {
    char *data;
    ptrdiff_t row_stride, column_stride; /* In bytes. */
    size_t rows, columns;
} fdl_tile;

typedef struct {
    /* Indexed by the tile's precision; the buffer has the table's. */
    void (*pack[2])(char *buffer, const fdl_tile *tile);
    void (*unpack)(const char *buffer, const fdl_tile *tile);
} fdl_tile_loops;

#endif
