#include "core/tile.h"

#include "simd/simd.h"

/* Reads a float32 or a float64 at any address. */
INLINE real read_value(const char *address, size_t itemsize) {
    if (itemsize == sizeof(float)) {
        float value;
        memcpy(&value, address, sizeof value);
        return (real)value;
    }
    double value;
    memcpy(&value, address, sizeof value);
    return (real)value;
}

INLINE void pack_rows(real *restrict to, fdl_tile tile, ptrdiff_t column_stride, size_t itemsize) {
    for (size_t row = 0; row < tile.rows; row++, to += tile.columns) {
        const char *from = tile.data + (ptrdiff_t)row * tile.row_stride;
        for (size_t column = 0; column < tile.columns; column++)
            to[column] = read_value(from + (ptrdiff_t)column * column_stride, itemsize);
    }
}

enum { BLOCK = 4 };

/* For a transposed tile: reads each of its cache lines in one visit, BLOCK columns at a time. */
INLINE void pack_columns(real *restrict to, fdl_tile tile, size_t itemsize) {
    for (size_t next = 0; next < tile.columns; next += BLOCK) {
        /* The last block steps back to stay whole, and copies some columns twice. */
        size_t column = smaller(next, tile.columns - BLOCK);
        const char *from = tile.data + (ptrdiff_t)column * tile.column_stride;
        for (size_t row = 0; row < tile.rows; row++)
            for (ptrdiff_t k = 0; k < BLOCK; k++)
                to[row * tile.columns + column + k] =
                    read_value(from + k * tile.column_stride + row * itemsize, itemsize);
    }
}

INLINE void pack(char *buffer, const fdl_tile *tile, size_t itemsize) {
    if (tile->column_stride == (ptrdiff_t)itemsize)
        pack_rows((real *)buffer, *tile, itemsize, itemsize);
    else if (tile->row_stride == (ptrdiff_t)itemsize && tile->columns >= BLOCK)
        pack_columns((real *)buffer, *tile, itemsize);
    else
        pack_rows((real *)buffer, *tile, tile->column_stride, itemsize);
}

static void pack_float32(char *buffer, const fdl_tile *tile) {
    pack(buffer, tile, sizeof(float));
}

static void pack_float64(char *buffer, const fdl_tile *tile) {
    pack(buffer, tile, sizeof(double));
}

static void unpack(const char *buffer, const fdl_tile *destination) {
    const fdl_tile tile = *destination;
    const real *from = (const real *)buffer;
    for (size_t row = 0; row < tile.rows; row++) {
        char *to = tile.data + (ptrdiff_t)row * tile.row_stride;
        for (size_t column = 0; column < tile.columns; column++)
            *(unaligned_real *)(to + (ptrdiff_t)column * tile.column_stride) = *from++;
    }
}

const fdl_tile_loops FDL_TABLE = {.pack = {pack_float32, pack_float64}, .unpack = unpack};
