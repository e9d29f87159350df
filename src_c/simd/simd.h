/* The vector types and their basic operations. Together with the other headers in this folder, it
 * hides the instruction set (ISA) from the loops.
 *
 * A file that includes it is compiled once per ISA, and with FDL_REAL_BITS set to 32 or 64. It
 * sees a scalar `real`, a vector `vec` of LANES of them, and C's operators on both. Loads and
 * stores take a lane count, so that one formula serves the full vectors and the tail. */
#ifndef FDL_SIMD_H
#define FDL_SIMD_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "platform/cpu.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
/* Unrolls the next loop fully, so that the arrays that it indexes can live in registers. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#    define UNROLL /* Instrumenting the unrolled code would take GCC many minutes. */
#elif defined(__clang__)
#    define UNROLL _Pragma("unroll")
#else
#    define UNROLL _Pragma("GCC unroll 16")
#endif
#define PASTE_(a, b, c) a##b##c
#define PASTE(a, b, c) PASTE_(a, b, c)

#if FDL_REAL_BITS == 32
typedef float real;
typedef int32_t real_bits;
#    define REAL_MIN FLT_MIN
#    define REAL_MAX FLT_MAX
#    define REAL_MAX_EXP FLT_MAX_EXP
#    define REAL_DIGITS FLT_MANT_DIG
#    define X86_TYPE _ps
#    define NEON_TYPE _f32
#else
typedef double real;
typedef int64_t real_bits;
#    define REAL_MIN DBL_MIN
#    define REAL_MAX DBL_MAX
#    define REAL_MAX_EXP DBL_MAX_EXP
#    define REAL_DIGITS DBL_MANT_DIG
#    define X86_TYPE _pd
#    define NEON_TYPE _f64
#endif

#if defined(__AVX512F__)
#    define VECTOR_BYTES 64
#    define X86(operation) PASTE(_mm512_, operation, X86_TYPE)
#elif defined(__AVX2__)
#    define VECTOR_BYTES 32
#    define X86(operation) PASTE(_mm256_, operation, X86_TYPE)
#elif defined(__x86_64__)
#    define VECTOR_BYTES 16
#    define X86(operation) PASTE(_mm_, operation, X86_TYPE)
#elif defined(__aarch64__)
#    define VECTOR_BYTES 16
#    define NEON(operation) PASTE(v, operation, NEON_TYPE)
#else
#    error "fastdl supports x86-64 and AArch64"
#endif

#ifdef X86
#    include <immintrin.h>
#else
#    include <arm_neon.h>
#endif

#if defined(__AVX512F__) || defined(NEON)
#    define VECTOR_REGISTERS 32
#else
#    define VECTOR_REGISTERS 16
#endif

#if defined(__FMA__) || defined(NEON)
#    define HAS_FUSED_MULTIPLY_ADD 1
#else
#    define HAS_FUSED_MULTIPLY_ADD 0
#endif

#define LANES (VECTOR_BYTES / sizeof(real))

/* A value at any address. Tensors that are mapped from a file often lie at odd offsets, and
 * reaching those through a plain `real *` would be undefined behaviour. */
typedef real unaligned_real __attribute__((aligned(1)));

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits mask __attribute__((vector_size(VECTOR_BYTES)));

INLINE size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

INLINE double from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Unlike ldexp, every compiler folds this to a constant. */
INLINE double power_of_2(int exponent) {
    return from_bits((uint64_t)(exponent + DBL_MAX_EXP - 1) << (DBL_MANT_DIG - 1));
}

/* The normal power of 2 nearest to 1 / size, for a finite `size` above 0. */
INLINE real reciprocal_power(double size) {
    return power_of_2((int)fmax(2 - REAL_MAX_EXP, fmin(REAL_MAX_EXP - 2, -ilogb(size))));
}

INLINE vec splat(real value) {
    return value - (vec){0}; /* Adding 0 would turn -0 into +0. */
}

/* True in lanes 0 to count - 1. */
INLINE mask first_lanes(size_t count) {
    mask lane;
    for (size_t i = 0; i < LANES; i++)
        lane[i] = (real_bits)i;
    return lane < (real_bits)count;
}

/* Reads `count` values, 1 to LANES, and no byte past them. The other lanes are 0. */
INLINE vec load(const unaligned_real *from, size_t count) {
    vec value = {0};
    if (__builtin_constant_p(count) && count == LANES) {
        memcpy(&value, from, sizeof value);
        return value;
    }
#if defined(__AVX512F__)
    value = X86(maskz_loadu)((1u << count) - 1, from);
#elif defined(__AVX2__)
    value = X86(maskload)(from, (__m256i)first_lanes(count));
#else
    for (size_t i = 0; i < LANES; i++)
        value[i] = i < count ? from[i] : 0;
#endif
    return value;
}

INLINE void store(unaligned_real *to, vec value, size_t count) {
    if (__builtin_constant_p(count) && count == LANES) {
        memcpy(to, &value, sizeof value);
        return;
    }
#if defined(__AVX512F__)
    X86(mask_storeu)(to, (1u << count) - 1, value);
#else
    /* AVX2's masked store is microcoded on AMD CPUs. */
    for (size_t i = 0; i < LANES; i++)
        if (i < count)
            to[i] = value[i];
#endif
}

/* A non-temporal store of a whole, aligned vector. Call finish_streaming() after the last one. */
INLINE void stream(real *to, vec value) {
#ifdef X86
    X86(stream)(to, value);
#else
    store(to, value, LANES);
#endif
}

INLINE void finish_streaming(void) {
#ifdef X86
    _mm_sfence();
#endif
}

/* How many whole values lie before the next vector boundary. */
INLINE size_t until_aligned(const unaligned_real *address) {
    return -(uintptr_t)address % VECTOR_BYTES / sizeof(real);
}

INLINE vec where(mask condition, vec yes, vec no) {
    return (vec)((condition & (mask)yes) | (~condition & (mask)no));
}

INLINE vec zero_where(mask condition, vec value) {
    return (vec)(~condition & (mask)value);
}

INLINE vec magnitude(vec value) {
    return (vec)(~(mask)splat(-0.0) & (mask)value);
}

INLINE vec root(vec value) {
#ifdef X86
    return X86(sqrt)(value);
#else
    return NEON(sqrtq)(value);
#endif
}

/* The larger of the two. A NaN in `value` gives NaN; one in `floor` may be ignored. */
INLINE vec at_least(vec value, vec floor) {
#ifdef X86
    return X86(max)(floor, value);
#else
    return NEON(maxq)(floor, value);
#endif
}

/* The result is unspecified if a lane is NaN. */
INLINE real largest_lane(vec value) {
#if defined(__AVX512F__)
    return X86(reduce_max)(value);
#else
    real largest = value[0];
    for (size_t lane = 1; lane < LANES; lane++)
        largest = value[lane] > largest ? value[lane] : largest;
    return largest;
#endif
}

/* a * b + c, fused where the ISA can. Its rounding thus depends on the ISA, so do not use it for
 * results that must equal the reference bit for bit. */
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(NEON)
    return NEON(fmaq)(c, a, b);
#elif defined(__FMA__)
    return X86(fmadd)(a, b, c);
#else
    return a * b + c;
#endif
}

/* Adds each lane to its own float64 total, and returns the rounding errors of doing so. */
INLINE vec add_lanes(double *restrict totals, vec value) {
#if FDL_REAL_BITS == 64
    vec before = load(totals, LANES), after = before + value;
    store(totals, after, LANES);
    return before - after + value;
#else
    typedef double wide __attribute__((vector_size(2 * VECTOR_BYTES), aligned(8), may_alias));
    *(wide *)totals += __builtin_convertvector(value, wide);
    return (vec){0};
#endif
}

/* Sums totals pairwise, overwriting them. Their count is a power of 2, up to 16. */
INLINE double sum_pairwise(double *totals, size_t count) {
#pragma GCC unroll 4
    for (size_t half = count / 2; half; half /= 2)
        for (size_t i = 0; i < half; i++)
            totals[i] += totals[i + half];
    return totals[0];
}

#endif
