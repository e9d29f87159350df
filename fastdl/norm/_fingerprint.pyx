"""Lets backward notice that x has changed since forward, without a copy of x.

A fingerprint has two parts. The loops take a checksum of all values while they read them anyway.
It notices a change to any one value, but not values that have only moved, and it is complete only
once all of x has been read. A few samples notice values that have moved, and are compared before
backward starts. Both compare bits, so NaN equals itself.
"""

cimport numpy as cnp
from libc.string cimport memcmp, memcpy

cnp.import_array()

cdef enum:
    # In sparse data, this many samples are chosen among the values unlike the most common one.
    OUTLIER_SAMPLES = 4
    # The search for them skips SEARCH_STEP equal values at a time, and ends at SEARCH_LIMIT values.
    SEARCH_STEP = 64
    SEARCH_LIMIT = 1 << 16

# 2^32 divided by the golden ratio. Samples spaced by this fraction do not alias with periodic data.
cdef uint32_t GOLDEN_STEP = 2654435769


cdef void take_samples(Fingerprint* fingerprint, ndarray packed_x, size_t size) noexcept:
    """Samples an array of `size` values, which is not empty."""
    cdef const char* data = packed_x.data
    cdef size_t itemsize = cnp.PyArray_ITEMSIZE(packed_x), k, index, repeats = 0
    cdef uint32_t fraction = 0
    cdef uint64_t bits, previous = 0, repeated = 0
    fingerprint.samples = min(size, <size_t>MAX_SAMPLES)
    for k in range(fingerprint.samples):
        index = k if size <= MAX_SAMPLES else fraction_of(size, fraction)
        fraction += GOLDEN_STEP
        bits = bits_at(data, itemsize, index)
        fingerprint.indices[k] = index
        fingerprint.bits[k] = bits
        repeats += bits == previous
        repeated = bits if bits == previous else repeated
        previous = bits
    if repeats >= MAX_SAMPLES - OUTLIER_SAMPLES and size > MAX_SAMPLES:
        sample_outliers(fingerprint, data, itemsize, size, background=repeated)


cdef int check_samples(const Fingerprint* fingerprint, ndarray packed_x) except -1:
    cdef size_t itemsize = cnp.PyArray_ITEMSIZE(packed_x), k
    for k in range(fingerprint.samples):
        if bits_at(packed_x.data, itemsize, fingerprint.indices[k]) != fingerprint.bits[k]:
            refuse_changed_x()
    return 0


cdef int refuse_changed_x() except -1:
    raise RuntimeError(
        "x has changed since the forward pass, so its gradients would be wrong; call backward "
        "before x is overwritten, or give forward a copy of x"
    )


cdef void sample_outliers(
    Fingerprint* fingerprint, const char* data, size_t itemsize, size_t size, uint64_t background
) noexcept:
    """Samples the first values that differ from the background, in place of the first samples.

    Two batches of one-hot rows have the same checksum, and mostly zeros in the same places.
    """
    cdef size_t found = 0, index = 0, end = min(size, <size_t>SEARCH_LIMIT), step_end
    cdef uint64_t bits
    while index < end:
        step_end = min(index + SEARCH_STEP, end)
        if is_all(data + index * itemsize, itemsize, step_end - index, background):
            index = step_end
        while index < step_end:
            bits = bits_at(data, itemsize, index)
            if bits != background:
                fingerprint.indices[found] = index
                fingerprint.bits[found] = bits
                found += 1
                if found == OUTLIER_SAMPLES:
                    return
            index += 1


cdef inline bint is_all(const char* data, size_t itemsize, size_t count, uint64_t bits) noexcept:
    """Whether the first value has these bits, and each value equals the next."""
    return (
        bits_at(data, itemsize, 0) == bits
        and memcmp(data, data + itemsize, (count - 1) * itemsize) == 0
    )


cdef inline size_t fraction_of(uint64_t size, uint64_t fraction) noexcept:
    """size * fraction / 2^32, without overflow."""
    return (size >> 32) * fraction + (<uint32_t>size * fraction >> 32)


cdef inline uint64_t bits_at(const char* data, size_t itemsize, size_t index) noexcept:
    cdef uint32_t narrow
    cdef uint64_t wide
    if itemsize == sizeof(uint32_t):
        memcpy(&narrow, data + index * sizeof(uint32_t), sizeof(uint32_t))
        return narrow
    memcpy(&wide, data + index * sizeof(uint64_t), sizeof(uint64_t))
    return wide
