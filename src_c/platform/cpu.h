/* The size of a cache line, and the few instructions that threads need on each CPU architecture.
 *
 * cpu_relax tells the CPU that this thread is in a spin loop. The float mode is a thread's rounding
 * and flush-to-zero settings, without the flags that record past exceptions. */
#ifndef FDL_CPU_H
#define FDL_CPU_H

#include <stdint.h>

#define CACHE_LINE 64

#ifdef __x86_64__
#    include <xmmintrin.h>

static inline void cpu_relax(void) {
    _mm_pause();
}

static inline uint64_t cpu_float_mode(void) {
    return _mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK;
}

static inline void cpu_set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#else
static inline void cpu_relax(void) {
    __asm__ volatile("yield");
}

static inline uint64_t cpu_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void cpu_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#endif

#endif
