/* bfloat16 is the upper half of a float32: the same range, with 8 bits of precision. */
#ifndef FDL_BFLOAT16_H
#define FDL_BFLOAT16_H

#include "simd/simd.h"

/* Whether this build can run multiply_add_pairs, on a CPU that has FDL_CPU_FAST_BFLOAT16. */
#if defined(__AVX512F__) && FDL_REAL_BITS == 32
#    define HAS_BFLOAT16_PAIRS 1
#else
#    define HAS_BFLOAT16_PAIRS 0
#endif

/* Rounds to the nearest bfloat16, with ties to even, and keeps the result as a float32. A float64
 * build has no use for it, and leaves its values as they are. */
INLINE vec round_to_bfloat16(vec value) {
#if FDL_REAL_BITS == 32
    typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
    words bits = (words)value;
    bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000;
    return where(value == value, (vec)bits, value);
#else
    return value;
#endif
}

/* A 32-bit lane that holds two bfloat16 values is called a pair. The two AVX512-BF16 instructions
 * below are inline assembly, so that the loops need not be built for one more instruction set. */

/* Rounds two vectors to bfloat16. Lane i of the result is the pair of first[i] and second[i]. */
INLINE vec make_pairs(vec first, vec second) {
#if HAS_BFLOAT16_PAIRS
    __m512i halves; /* All of `first`, and then all of `second`. */
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(first), "v"(second));
    mask zip;
    for (int lane = 0; lane < (int)LANES; lane++)
        zip[lane] = lane | (lane + 16) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)zip, halves);
#else
    (void)second;
    return first;
#endif
}

/* In each lane, adds the dot product of a's pair and b's pair to `sum`. */
INLINE vec multiply_add_pairs(vec a, vec b, vec sum) {
#if HAS_BFLOAT16_PAIRS
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    (void)a, (void)b;
#endif
    return sum;
}

#endif
