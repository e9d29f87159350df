/* exp, sigmoid and tanh on vectors, with a relative error of up to 2 or 3 machine epsilons. */
#ifndef FDL_EXPONENTIAL_H
#define FDL_EXPONENTIAL_H

#include "simd/simd.h"

/* e^x = power * (1 + rest) */
typedef struct {
    vec power, rest;
} exponential_parts;

/* For |x| beyond this, e^x is close to overflowing or to being subnormal. */
#define EXPONENT_LIMIT ((real)((REAL_MAX_EXP - 3) * 0.6931471805599453))

INLINE exponential_parts split_exponential(vec x) {
    x = -at_least(-at_least(x, splat(-EXPONENT_LIMIT)), splat(-EXPONENT_LIMIT));
    /* Adding this rounds to an integer n, and leaves n plus the exponent's bias in the low bits. */
    const real rounder = 1.5 * power_of_2(REAL_DIGITS - 1) + (REAL_MAX_EXP - 1);
    vec shifted = multiply_add(x, splat(1.4426950408889634), splat(rounder)), n = shifted - rounder;
    /* ln 2 in two parts, the first so short that its product with n is exact. */
    const double ln2_high = FDL_REAL_BITS == 32 ? 0x1.62ep-1 : 0x1.62e42feep-1;
    const double ln2_low = 0x1.62e42feep-1 - ln2_high + 0x1.a39ef35793c76p-33;
    vec r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));

    /* Taylor's series, with enough terms for full precision at |r| <= ln(2)/2. */
    static const double factorial[] = {
        1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800};
    enum { DEGREE = FDL_REAL_BITS == 32 ? 7 : 13 };
    vec series = splat(1 / factorial[DEGREE]);
    for (int k = DEGREE - 1; k >= 2; k--)
        series = multiply_add(series, r, splat(1 / factorial[k]));
    vec power = (vec)(((mask)shifted & (2 * REAL_MAX_EXP - 1)) << (REAL_DIGITS - 1));
    return (exponential_parts){power, multiply_add(series, r * r, r)};
}

/* Gives 0 below -EXPONENT_LIMIT, and infinity above EXPONENT_LIMIT. */
INLINE vec exponential(vec x) {
    exponential_parts e = split_exponential(x);
    vec value = zero_where(x < -EXPONENT_LIMIT, multiply_add(e.power, e.rest, e.power));
    return where(x > EXPONENT_LIMIT, splat(INFINITY), value);
}

INLINE vec sigmoid(vec x) {
    return 1 / (1 + exponential(-x));
}

INLINE vec hyperbolic_tangent(vec x) {
    exponential_parts e = split_exponential(x + x);
    vec exp_minus_one = multiply_add(e.power, e.rest, e.power - 1);
    return exp_minus_one / (exp_minus_one + 2);
}

#endif
