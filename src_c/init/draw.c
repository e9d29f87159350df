/* fastdl/reference/draw.py is the specification. The C library's log and sin would not vectorize,
 * and differ between systems. These series, in float64 without FMA, give the same bits on all. */
#include "init/draw.h"

#include "data/splitmix.h"
#include "simd/simd.h"

#define ONE_BITS UINT64_C(0x3FF0000000000000)
#define FRACTION_BITS UINT64_C(0x000FFFFFFFFFFFFF)

enum { BATCH = 64 };

/* The middle of one of 2^52 equal parts of (0, 1). */
INLINE double uniform(uint64_t state, size_t k) {
    return from_bits(ONE_BITS | fdl_mix(state + (k + 1) * FDL_GOLDEN) >> 12) - (1 - 0x1p-53);
}

/* For 0 < x < 1, as x = 2^n * m with m within a factor sqrt(2) of 1. */
INLINE double logarithm(double x) {
    const uint64_t root_half = UINT64_C(0x3FE6A09E667F3BCD);
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits += ONE_BITS - root_half;
    double n = from_bits(UINT64_C(0x4330000000000000) | bits >> 52) - (0x1p52 + 1023);
    double m = from_bits((bits & FRACTION_BITS) + root_half), s = (m - 1) / (m + 1), series = 0;
#pragma GCC unroll 16
    for (int k = 21; k >= 1; k -= 2) /* ln m = 2 atanh s */
        series = series * (s * s) + 2.0 / k;
    return n * 0.6931471805599453 + s * series;
}

/* Taylor's series for cos x if `odd` is 0, and for sin x / x if it is 1, where |x| <= pi/2. */
INLINE double wave(double x, int odd) {
    double series = 1;
#pragma GCC unroll 16
    for (int k = 20 + odd; k > 1; k -= 2)
        series = 1 - series * (x * x * (1.0 / (k * (k - 1))));
    return series;
}

/* Box and Muller's transform, from half of the angle. */
INLINE void make_normal(double *pair) {
    double radius = sqrt(-2 * logarithm(pair[0])), half = (pair[1] - 0.5) * 3.141592653589793;
    double cosine = wave(half, 0), sine = half * wave(half, 1);
    pair[0] = radius * (cosine - sine) * (cosine + sine);
    pair[1] = radius * 2 * sine * cosine;
}

static void fill(const fdl_draw *shared, size_t first, size_t end) {
    const fdl_draw job = *shared;
    const double centre = job.normal ? 0 : 0.5, scale = job.deviation * (job.normal ? 1 : sqrt(12));
    for (; first < end; first += BATCH) {
        size_t count = smaller(end - first, BATCH), pairs = (count + 1) / 2;
        double values[BATCH];
        for (size_t k = 0; k < 2 * pairs; k++)
            values[k] = uniform(job.state, first + k);
        for (size_t k = 0; job.normal && k < pairs; k++)
            make_normal(values + 2 * k);
        for (size_t k = 0; k < count; k++)
            ((real *)job.values)[first + k] = (values[k] - centre) * scale;
    }
}

const fdl_draw_loops FDL_TABLE = {.fill = fill};
