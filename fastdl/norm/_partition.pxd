cdef enum:
    SAMPLES = 16


cdef struct Plan:
    size_t fold  # As in src_c/norm/batchnorm.h.
    size_t group_features, groups
    size_t part_rows, part_length, parts_per_run, parts
    size_t offsets[SAMPLES]  # Of the values that a pivot is guessed from.
    size_t samples


cdef Plan partition(size_t rows, size_t features, size_t run, size_t itemsize, bint sums) noexcept
