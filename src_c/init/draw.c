/* fastdl/reference/draw.py is the specification. The C library's log and sin would not vectorize,
 * and differ between systems. The series here, in float64 without FMA, give the same bits on all.
 */
#include "init/draw.h"

#include "data/splitmix.h"
#include "simd/simd.h"

#define ONE_BITS UINT64_C(0x3FF0000000000000)
#define FRACTION_BITS UINT64_C(0x000FFFFFFFFFFFFF)

enum { BATCH = 64 };

/* Value k of the stream: the midpoint of one of 2^52 equal parts of (0, 1). */
INLINE double uniform(uint64_t state, size_t k) {
    uint64_t word = fdl_mix(state + (k + 1) * FDL_GOLDEN);
    double one_to_two = from_bits(ONE_BITS | word >> 12);
    return one_to_two - (1 - 0x1p-53);
}

/* ln x for 0 < x < 1. It splits x into 2^n * m, with m between sqrt(1/2) and sqrt(2). */
INLINE double logarithm(double x) {
    const uint64_t sqrt_half_bits = UINT64_C(0x3FE6A09E667F3BCD);
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits += ONE_BITS - sqrt_half_bits;
    /* Placing the exponent in the low bits of 2^52 converts it to a double, even with SSE2. */
    double n = from_bits(UINT64_C(0x4330000000000000) | bits >> 52) - (0x1p52 + 1023);
    double m = from_bits((bits & FRACTION_BITS) + sqrt_half_bits);
    double s = (m - 1) / (m + 1);
    double series = 0;
#pragma GCC unroll 16
    for (int k = 21; k >= 1; k -= 2) /* ln m = 2 atanh s */
        series = series * (s * s) + 2.0 / k;
    return n * 0.6931471805599453 + s * series;
}

/* 1 - x^2 / 2! + ... up to an even `degree`, or 1 - x^2 / 3! + ... up to an odd one. */
INLINE double alternating_series(double x, int degree) {
    double series = 1;
#pragma GCC unroll 16
    for (int k = degree; k > 1; k -= 2)
        series = 1 - series * (x * x * (1.0 / (k * (k - 1))));
    return series;
}

/* Taylor series, which are accurate for |x| <= pi/2. */
INLINE double cosine(double x) {
    return alternating_series(x, 20);
}

INLINE double sine(double x) {
    return x * alternating_series(x, 21);
}

/* The Box-Muller transform, which turns two uniform values into two normal ones. It takes the sine
 * and cosine of half the angle, where the series are accurate, and then doubles the angle. */
INLINE void make_normal(double *pair) {
    double radius = sqrt(-2 * logarithm(pair[0]));
    double half_angle = (pair[1] - 0.5) * 3.141592653589793;
    double c = cosine(half_angle), s = sine(half_angle);
    pair[0] = radius * (c - s) * (c + s);
    pair[1] = radius * 2 * s * c;
}

static void fill(const fdl_draw *shared, size_t first, size_t end) {
    const fdl_draw job = *shared;
    const double centre = job.normal ? 0 : 0.5;
    /* A uniform value in (0, 1) has the variance 1/12. */
    const double scale = job.deviation * (job.normal ? 1 : sqrt(12));
    for (; first < end; first += BATCH) {
        size_t count = smaller(end - first, BATCH);
        size_t pairs = (count + 1) / 2;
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
