from fastdl.norm._loops cimport fdl_block, fdl_group


cdef struct ExtremeFeature:
    size_t index  # Within its group.
    long double r  # 1 / sqrt(var + eps)
    long double dbeta_per_value, dgamma_per_value

cdef struct ExtremeFeatures:
    const fdl_group* group
    int precision
    ExtremeFeature* features
    size_t count


cdef void list_extreme_features(
    ExtremeFeatures* extreme, const fdl_group* group, int precision
) noexcept nogil
cdef void sum_extreme_gradients(ExtremeFeatures* extreme, const fdl_block* all_rows) noexcept nogil
cdef double* compute_extreme_outputs(
    const ExtremeFeatures* extreme, const fdl_block* block
) noexcept nogil
cdef void store_extreme_outputs(
    const ExtremeFeatures* extreme, const fdl_block* block, const double* outputs
) noexcept nogil
