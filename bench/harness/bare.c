/* The machine's limits. All loops but the last move the same bytes as a kernel, and compute next to
 * nothing. The last computes as much as a matrix product, and moves nothing. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef uint32_t word;

static size_t least(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Reads the first of `count` arrays, `stride` words apart, and rewrites the others. */
void update(int threads, word *arrays, size_t count, size_t stride, size_t size) {
    word *g = arrays, *p = g + stride, *a = p + stride, *b = a + stride, *c = b + stride;
#pragma omp parallel for simd num_threads(threads)
    for (size_t i = 0; i < size; i++) {
        p[i] += g[i];
        a[i] += g[i];
        if (count > 3)
            b[i] += g[i];
        if (count > 4)
            c[i] += g[i];
    }
}

/* With `sums`, reads the inputs once more first. `dy` may be NULL. */
void normalize(int threads, const word *x, const word *dy, word *out, size_t size, size_t sums) {
    enum { BLOCK = 1024 };
    word total = 0;
#pragma omp parallel num_threads(threads)
    {
        if (sums) {
#pragma omp for reduction(+ : total)
            for (size_t first = 0; first < size; first += BLOCK)
                for (size_t i = first, end = least(first + BLOCK, size); i < end; i++)
                    total += dy ? x[i] + dy[i] : x[i];
        }
        word offset = total;
#pragma omp for nowait
        for (size_t first = 0; first < size; first += BLOCK)
            for (size_t i = first, end = least(first + BLOCK, size); i < end; i++)
                out[i] = offset + (dy ? x[i] + dy[i] : x[i]);
    }
}

/* The swaps of a shuffle whose random draws are already made. */
void swap(int threads, int64_t *order, const uint32_t *partners, size_t size) {
    (void)threads;
    for (size_t i = 0; i < size; i++) {
        __builtin_prefetch(order + partners[i + 32 < size ? i + 32 : i]);
        order[i] = order[partners[i]];
        order[partners[i]] = (int64_t)i;
    }
}

/* An epoch, in an order that is already drawn, of a source of shape (planes, rows, bytes). */
void gather(int threads, char *out, const char *source, const int64_t *order, size_t planes,
            size_t rows, size_t bytes, size_t batch) {
#pragma omp parallel num_threads(threads)
    for (size_t first = 0; first < rows; first += batch) {
        size_t count = least(rows - first, batch);
#pragma omp for collapse(2)
        for (size_t plane = 0; plane < planes; plane++)
            for (size_t i = first; i < first + count; i++) {
                const char *from = source + plane * rows * bytes;
                char *to = out + (plane * batch + i - first) * bytes;
                __builtin_prefetch(from + order[i + 16 < rows ? i + 16 : i] * bytes);
                if (bytes == 4)
                    memcpy(to, from + order[i] * 4, 4);
                else
                    memcpy(to, from + order[i] * bytes, bytes);
            }
    }
}

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));

/* `count` float32 multiply-adds, in enough independent chains to keep every unit busy. */
void multiply_add(int threads, size_t count) {
    size_t rounds = count / (CHAINS * sizeof(floats) / sizeof(float)) / threads;
#pragma omp parallel num_threads(threads)
    {
        volatile floats unknown = {1}; /* The compiler can neither precompute nor drop the work. */
        floats sums[CHAINS], factor = unknown / 2;
        for (int k = 0; k < CHAINS; k++)
            sums[k] = unknown + (float)k;
        for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 24
            for (int k = 0; k < CHAINS; k++)
                sums[k] = sums[k] * factor + factor;
        for (int k = 0; k < CHAINS; k++)
            factor += sums[k];
        unknown = factor;
    }
}
