from libc.stdint cimport uint32_t, uint64_t
from numpy cimport ndarray


cdef enum:
    MAX_SAMPLES = 16

cdef struct Fingerprint:
    uint32_t checksum
    size_t samples
    size_t indices[MAX_SAMPLES]  # In memory order.
    uint64_t bits[MAX_SAMPLES]


cdef void take_samples(Fingerprint* fingerprint, ndarray packed_x, size_t size) noexcept
cdef int check_samples(const Fingerprint* fingerprint, ndarray packed_x) except -1
cdef int refuse_changed_x() except -1
