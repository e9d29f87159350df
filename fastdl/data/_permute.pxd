from libc.stdint cimport uint64_t


cdef extern from "data/splitmix.h" nogil:
    const uint64_t GOLDEN "FDL_GOLDEN"
    uint64_t mix "fdl_mix"(uint64_t word)


cdef inline uint64_t absorb(uint64_t state, uint64_t word) noexcept nogil:
    """Hashes one more word of a seed into a state, which starts at 0."""
    return mix((state + GOLDEN) ^ word)


cpdef object resolve_seed(object seed)
cpdef uint64_t first_state(object seed, uint64_t epoch) except? 0
