/* Copies between a small packed buffer and an array of any strides, so that the other loops have
 * to handle only contiguous values of one precision. */
#ifndef FDL_TILE_H
#define FDL_TILE_H

#include <stddef.h>

/* With this size, the tiles of all operands fit in the level 1 and level 2 caches together. */
enum { FDL_TILE_BYTES = 16384 };

typedef struct {
    char *data;                          /* May be unaligned, and so may the strides. */
    ptrdiff_t row_stride, column_stride; /* In bytes. */
    size_t rows, columns;
} fdl_tile;

typedef struct {
    /* Copies a tile into the buffer. The index is the tile's precision, and the buffer has the
     * precision that this table was compiled for. */
    void (*pack[2])(char *buffer, const fdl_tile *tile);
    /* Copies the buffer back into a tile of the same precision. */
    void (*unpack)(const char *buffer, const fdl_tile *tile);
} fdl_tile_loops;

#endif
