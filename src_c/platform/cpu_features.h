/* Which optional instructions this CPU runs and the operating system supports. */
#ifndef FDL_CPU_FEATURES_H
#define FDL_CPU_FEATURES_H

#include <stdint.h>

/* Each of the first two stands for all the compiler flags of one instruction set in setup.py. */
enum {
    FDL_CPU_AVX2 = 1 << 0,   /* With FMA. */
    FDL_CPU_AVX512 = 1 << 1, /* The F, DQ, BW and VL subsets, with all of FDL_CPU_AVX2. */
    /* AVX512-BF16's dot product, on a CPU where it does more work per cycle than float32's
     * multiply-add. It does twice the work per instruction. AMD's CPUs run both instructions at the
     * same rate, but Intel's run the dot product at half that rate or less. */
    FDL_CPU_FAST_BFLOAT16 = 1 << 2,
};

/* This CPU's features, as a combination of the bits above. */
unsigned fdl_cpu_features(void);

/* The features of an x86 CPU that gives these answers to `cpuid` and `xgetbv`. The vendor plays no
 * part. This is a separate function so that tests can describe CPUs that are not at hand. */
unsigned fdl_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t xcr0);

#endif
