/* A checksum that costs two instructions per vector: the sum, modulo 2^32, of the squares of the
 * data's signed 16-bit pieces. It depends on neither the order of the values nor the vector width,
 * and lanes of 0 add nothing. A plain sum would miss changes of sign, which cancel in pairs. */
#ifndef FDL_CHECKSUM_H
#define FDL_CHECKSUM_H

#include "simd/simd.h"

typedef uint32_t checksum_lanes __attribute__((vector_size(VECTOR_BYTES)));

/* Returns `values` unchanged, but forces them into a register. Otherwise GCC loads them a second
 * time, as integers, for the checksum. */
INLINE vec in_register(vec values) {
#ifdef X86
    __asm__("" : "+v"(values));
#endif
    return values;
}

INLINE checksum_lanes add_to_checksum(checksum_lanes sum, vec values) {
#if defined(__AVX512F__)
    return sum + (checksum_lanes)_mm512_madd_epi16((__m512i)values, (__m512i)values);
#elif defined(__AVX2__)
    return sum + (checksum_lanes)_mm256_madd_epi16((__m256i)values, (__m256i)values);
#elif defined(__x86_64__)
    return sum + (checksum_lanes)_mm_madd_epi16((__m128i)values, (__m128i)values);
#else
    int16x8_t pieces = (int16x8_t)values;
    int32x4_t low = vmlal_s16((int32x4_t)sum, vget_low_s16(pieces), vget_low_s16(pieces));
    return (checksum_lanes)vmlal_high_s16(low, pieces, pieces);
#endif
}

INLINE uint32_t finish_checksum(checksum_lanes sum) {
    uint32_t total = 0;
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof total; lane++)
        total += sum[lane];
    return total;
}

#endif
