/* Gathers each instruction set's tables, and finds those that a CPU can run. This file is compiled
 * for the baseline instruction set, so it is safe to run on any CPU. */
#include "core/loops.h"
#include "platform/cpu_features.h"

/* setup.py names each table <type>_<isa>_<bits>. */
#define DECLARE_TYPED(isa, type, file) extern const type type##_##isa##_32, type##_##isa##_64;
#define DECLARE_UNTYPED(isa, type, file) extern const type type##_##isa##_32;
#define LIST_TYPED(isa, type, file) .type##_tables = {&type##_##isa##_32, &type##_##isa##_64},
#define LIST_UNTYPED(isa, type, file) .type##_table = &type##_##isa##_32,

#define DEFINE_ISA(isa, features)                                                                  \
    FDL_LOOP_FILES(DECLARE_TYPED, DECLARE_UNTYPED, isa)                                            \
    static const fdl_isa isa = {.name = #isa,                                                      \
                                .required_features = features,                                     \
                                .vector_bytes = &fdl_optim_loops_##isa##_32.vector_bytes,          \
                                FDL_LOOP_FILES(LIST_TYPED, LIST_UNTYPED, isa)}

/* The same instruction sets as ISA_FLAGS in setup.py, narrowest first. */
#ifdef __x86_64__
DEFINE_ISA(sse2, 0);
DEFINE_ISA(avx2, FDL_CPU_AVX2);
DEFINE_ISA(avx512, FDL_CPU_AVX512);
static const fdl_isa *const ISAS[] = {&sse2, &avx2, &avx512};
#else
DEFINE_ISA(neon, 0);
static const fdl_isa *const ISAS[] = {&neon};
#endif

const fdl_isa *fdl_supported_isa(unsigned cpu_features, int index) {
    int supported = 0;
    for (size_t k = 0; k < sizeof ISAS / sizeof *ISAS; k++) {
        unsigned missing = ISAS[k]->required_features & ~cpu_features;
        if (!missing && supported++ == index)
            return ISAS[k];
    }
    return NULL;
}
