#ifndef FDL_TINY_GRADIENTS_H
#define FDL_TINY_GRADIENTS_H

#include "simd/simd.h"

/* Zeroes gradients too small to change a weight. Their products would be subnormal, and on many
 * CPUs that is slow. */
INLINE vec flush_tiny(vec gradient) {
    return zero_where(magnitude(gradient) < (real)power_of_2(-REAL_MAX_EXP * 3 / 4), gradient);
}

#endif
