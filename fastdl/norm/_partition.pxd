cdef enum:
    PIVOT_SAMPLES = 16


cdef struct Partition:
    size_t fold  # As in src_c/norm/batchnorm.h.
    size_t groups, group_features
    # Each group has `parts` parts. A part has `part_length` values of each run in `part_rows` rows.
    size_t parts, part_rows, part_length, parts_per_run
    # The values that a pivot is guessed from, as offsets from a feature's first value.
    size_t samples
    size_t sample_offsets[PIVOT_SAMPLES]


cdef Partition partition(
    size_t rows, size_t features, size_t run, size_t itemsize, bint two_passes
) noexcept
