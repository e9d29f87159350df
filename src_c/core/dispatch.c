/* Finds the loops that this CPU can run. Compiled for the baseline, like all that precedes it. */
#include "core/loops.h"

#define DEFINE_ISA(isa)                                                                            \
    extern const fdl_optim_loops fdl_optim_##isa##_32, fdl_optim_##isa##_64;                       \
    extern const fdl_batchnorm_loops fdl_batchnorm_##isa##_32, fdl_batchnorm_##isa##_64;           \
    extern const fdl_feature_loops fdl_feature_math_##isa##_32, fdl_feature_math_##isa##_64;       \
    extern const fdl_dense_loops fdl_activations_##isa##_32, fdl_activations_##isa##_64;           \
    extern const fdl_draw_loops fdl_draw_##isa##_32, fdl_draw_##isa##_64;                          \
    extern const fdl_tile_loops fdl_tile_##isa##_32, fdl_tile_##isa##_64;                          \
    extern const fdl_gather_loops fdl_gather_##isa##_32;                                           \
    static const fdl_isa isa = {#isa,                                                              \
                                &fdl_optim_##isa##_32.vector_bytes,                                \
                                {&fdl_optim_##isa##_32, &fdl_optim_##isa##_64},                    \
                                {&fdl_batchnorm_##isa##_32, &fdl_batchnorm_##isa##_64},            \
                                {&fdl_feature_math_##isa##_32, &fdl_feature_math_##isa##_64},      \
                                {&fdl_activations_##isa##_32, &fdl_activations_##isa##_64},        \
                                {&fdl_draw_##isa##_32, &fdl_draw_##isa##_64},                      \
                                {&fdl_tile_##isa##_32, &fdl_tile_##isa##_64},                      \
                                &fdl_gather_##isa##_32}

#ifdef __x86_64__
DEFINE_ISA(sse2);
DEFINE_ISA(avx2);
DEFINE_ISA(avx512);

const fdl_isa *fdl_supported_isa(int index) {
    /* The builtin also asks whether the operating system saves the wide registers. */
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
    const fdl_isa *all[] = {&sse2, &avx2, &avx512};
    return index < 1 + has_avx2 + has_avx512 ? all[index] : NULL;
}
#else
DEFINE_ISA(neon);

const fdl_isa *fdl_supported_isa(int index) {
    return index == 0 ? &neon : NULL;
}
#endif
