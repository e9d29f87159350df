#include "platform/cpu_features.h"

#include <stdbool.h>

#define LEAF1_FMA (1u << 12)
#define LEAF1_OSXSAVE (1u << 27) /* The operating system has enabled `xgetbv`. */
#define LEAF1_AVX (1u << 28)

#define LEAF7_AVX2 (1u << 5)
#define LEAF7_AVX512F (1u << 16)
#define LEAF7_AVX512DQ (1u << 17)
#define LEAF7_AVX512BW (1u << 30)
#define LEAF7_AVX512VL (1u << 31)
#define LEAF7_1_AVX512_BF16 (1u << 5)

/* XCR0 lists the registers that the operating system saves when it switches threads. */
#define XCR0_XMM_AND_YMM 0x06u
#define XCR0_MASKS_AND_ZMM 0xE0u

static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

unsigned fdl_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t xcr0) {
    if (!has_all(leaf1_ecx, LEAF1_OSXSAVE | LEAF1_AVX | LEAF1_FMA) ||
        !has_all(leaf7_ebx, LEAF7_AVX2) || !has_all(xcr0, XCR0_XMM_AND_YMM))
        return 0;
    if (!has_all(leaf7_ebx, LEAF7_AVX512F | LEAF7_AVX512DQ | LEAF7_AVX512BW | LEAF7_AVX512VL) ||
        !has_all(xcr0, XCR0_MASKS_AND_ZMM))
        return FDL_CPU_AVX2;
    return FDL_CPU_AVX2 | FDL_CPU_AVX512;
}

#ifdef __x86_64__
#    include <cpuid.h>

static bool has_fast_bfloat16(void) {
    unsigned vendor = 0, leaf7_1_eax = 0, unused;
    __get_cpuid(0, &unused, &vendor, &unused, &unused);
    __get_cpuid_count(7, 1, &leaf7_1_eax, &unused, &unused, &unused);
    return vendor == signature_AMD_ebx && leaf7_1_eax & LEAF7_1_AVX512_BF16;
}

unsigned fdl_cpu_features(void) {
    /* A leaf that the CPU lacks leaves its output at 0. */
    unsigned leaf1_ecx = 0, leaf7_ebx = 0, xcr0 = 0, unused;
    __get_cpuid(1, &unused, &unused, &leaf1_ecx, &unused);
    __get_cpuid_count(7, 0, &unused, &leaf7_ebx, &unused, &unused);
    if (leaf1_ecx & LEAF1_OSXSAVE) /* Otherwise the instruction is illegal. */
        __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(unused) : "c"(0));
    unsigned features = fdl_x86_features(leaf1_ecx, leaf7_ebx, xcr0);
    if (features & FDL_CPU_AVX512 && has_fast_bfloat16())
        features |= FDL_CPU_FAST_BFLOAT16;
    return features;
}
#else
unsigned fdl_cpu_features(void) {
    return 0; /* Every AArch64 CPU has NEON. */
}
#endif
