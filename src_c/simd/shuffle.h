/* Moves values between the lanes of vectors: transposes, and sums in an order that is the same for
 * every vector width. */
#ifndef FDL_SHUFFLE_H
#define FDL_SHUFFLE_H

#include "simd/simd.h"

/* LANES as the preprocessor can read it. */
#define LANE_COUNT (VECTOR_BYTES * 8 / FDL_REAL_BITS)

/* Expands to index(0), index(1), ..., index(LANES - 1). */
#define LANES_2(index) index(0), index(1)
#define LANES_4(index) LANES_2(index), index(2), index(3)
#define LANES_8(index) LANES_4(index), index(4), index(5), index(6), index(7)
#define LANES_16(index)                                                                            \
    LANES_8(index), index(8), index(9), index(10), index(11), index(12), index(13), index(14),     \
        index(15)
#if LANE_COUNT == 16
#    define EACH_LANE LANES_16
#elif LANE_COUNT == 8
#    define EACH_LANE LANES_8
#elif LANE_COUNT == 4
#    define EACH_LANE LANES_4
#else
#    define EACH_LANE LANES_2
#endif

/* Lane i of the result is lane index(i) of a and b laid end to end. */
#ifdef __clang__
#    define SHUFFLE(a, b, index) __builtin_shufflevector(a, b, EACH_LANE(index))
#else
#    define SHUFFLE(a, b, index) __builtin_shuffle(a, b, (mask){EACH_LANE(index)})
#endif

#define ZIP_LOW(i) (i / 2 + i % 2 * LANE_COUNT)
#define ZIP_HIGH(i) (ZIP_LOW(i) + LANE_COUNT / 2)

/* Transposes LANES vectors, as a square matrix, by interleaving its halves log2(LANES) times. */
INLINE void transpose(vec *rows) {
    UNROLL
    for (size_t round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLL
        for (size_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL
        for (size_t i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

/* A line is a cache line of values, held in as many vectors as that takes. A sum that keeps one
 * partial sum for each value of a line rounds the same way on every instruction set. */
#define LINE_VALUES (CACHE_LINE / sizeof(real))
#define LINE_VECTORS (CACHE_LINE / VECTOR_BYTES)

typedef struct {
    vec part[LINE_VECTORS];
} line;

#define ACROSS_8(i) ((i ^ 8) % LANE_COUNT)
#define ACROSS_4(i) ((i ^ 4) % LANE_COUNT)
#define ACROSS_2(i) ((i ^ 2) % LANE_COUNT)
#define ACROSS_1(i) (i ^ 1)

/* Adds the upper half of a line to the lower half, until one value is left. */
INLINE real sum_line(line sums) {
    UNROLL
    for (size_t half = LINE_VECTORS / 2; half; half /= 2)
        for (size_t i = 0; i < half; i++)
            sums.part[i] += sums.part[i + half];
    vec sum = sums.part[0];
    if (LANES > 8)
        sum += SHUFFLE(sum, sum, ACROSS_8);
    if (LANES > 4)
        sum += SHUFFLE(sum, sum, ACROSS_4);
    if (LANES > 2)
        sum += SHUFFLE(sum, sum, ACROSS_2);
    return (sum + SHUFFLE(sum, sum, ACROSS_1))[0];
}

/* Reads the vector at `index` of an array of `size` values. Lanes past its end are 0. */
INLINE vec load_within(const unaligned_real *values, size_t index, size_t size) {
    if (index + LANES <= size)
        return load(values + index, LANES);
    return index < size ? load(values + index, size - index) : (vec){0};
}

INLINE void add_squares(line *sums, const real *values, size_t index, size_t size) {
    UNROLL
    for (size_t part = 0; part < LINE_VECTORS; part++) {
        vec value = load_within(values, index + part * LANES, size);
        sums->part[part] = multiply_add(value, value, sums->part[part]);
    }
}

INLINE double sum_of_squares(const real *values, size_t size) {
    enum { SUM_DEPTH = 64 }; /* Lines in a partial sum, before it is added to a float64 total. */
    double total = 0;
    for (size_t i = 0; i < size;) {
        size_t end = smaller(i + SUM_DEPTH * LINE_VALUES, size);
        line even = {0}, odd = {0};
        for (; i + 2 * LINE_VALUES <= end; i += 2 * LINE_VALUES) {
            add_squares(&even, values + i, 0, LINE_VALUES);
            add_squares(&odd, values + i + LINE_VALUES, 0, LINE_VALUES);
        }
        for (; i < end; i += LINE_VALUES)
            add_squares(&even, values, i, end);
        for (size_t part = 0; part < LINE_VECTORS; part++)
            even.part[part] += odd.part[part];
        total += sum_line(even);
    }
    return total;
}

#endif
