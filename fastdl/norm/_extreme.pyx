"""BatchNorm for the rare features whose numbers are too extreme for the vector loops.

Those loops work in the data's precision, where an intermediate value can overflow or underflow
although the result is in range. src_c/norm/feature_math.c marks each feature where that can happen.
Here it is computed again, one value at a time, by the textbook formulas in long double.
"""

from libc.math cimport sqrtl
from libc.stdlib cimport malloc

from fastdl._core.loops cimport itemsize_of
from fastdl.norm._vector cimport Vector, set_value_at, value_at


cdef void list_extreme_features(
    ExtremeFeatures* extreme, const fdl_group* group, int precision
) noexcept nogil:
    """Lists the marked features. The caller frees `features`, which is NULL without memory."""
    cdef size_t k
    extreme.group = group
    extreme.precision = precision
    extreme.count = 0
    extreme.features = <ExtremeFeature*>malloc(group.features * sizeof(ExtremeFeature))
    if not extreme.features:
        return
    for k in range(group.features):
        if group.extreme[k]:
            extreme.features[extreme.count].index = k
            extreme.features[extreme.count].r = 1 / sqrtl(<long double>group.var[k] + group.eps)
            extreme.count += 1


cdef void sum_extreme_gradients(ExtremeFeatures* extreme, const fdl_block* all_rows) noexcept nogil:
    """Replaces the features' dbeta and dgamma, which the group holds as `sum` and `dot`."""
    cdef const fdl_group* group = extreme.group
    cdef ExtremeFeature* feature
    cdef long double dbeta, dgamma, x_hat, dy
    cdef size_t k, row, start, i
    for k in range(extreme.count):
        feature = &extreme.features[k]
        dbeta = dgamma = 0
        for row in range(all_rows.rows):
            start = start_of_run(group, feature, row)
            for i in range(start, start + all_rows.length):
                x_hat = standardized(group, feature, read(extreme, all_rows.x, i))
                dy = masked(group, feature, x_hat, read(extreme, all_rows.dy, i))
                dbeta += dy
                dgamma += dy * x_hat
        group.sum[feature.index] = <double>dbeta
        group.dot[feature.index] = <double>dgamma
        feature.dbeta_per_value = dbeta / group.count
        feature.dgamma_per_value = dgamma / group.count


cdef double* compute_extreme_outputs(
    const ExtremeFeatures* extreme, const fdl_block* block
) noexcept nogil:
    """The features' y or dx in this block. The caller frees it. It is NULL without memory."""
    cdef size_t size = block.rows * extreme.count * block.length
    cdef double* outputs = <double*>malloc(size * sizeof(double))
    cdef size_t row, k, start, i, done = 0
    if not outputs:
        return NULL
    for row in range(block.rows):
        for k in range(extreme.count):
            start = start_of_run(extreme.group, &extreme.features[k], row)
            for i in range(start, start + block.length):
                outputs[done] = <double>output_at(extreme, &extreme.features[k], block, i)
                done += 1
    return outputs


cdef void store_extreme_outputs(
    const ExtremeFeatures* extreme, const fdl_block* block, const double* outputs
) noexcept nogil:
    cdef Vector out = Vector(block.out, itemsize_of(extreme.precision), extreme.precision)
    cdef size_t row, k, start, i, done = 0
    for row in range(block.rows):
        for k in range(extreme.count):
            start = start_of_run(extreme.group, &extreme.features[k], row)
            for i in range(start, start + block.length):
                set_value_at(out, i, outputs[done])
                done += 1


cdef inline size_t start_of_run(
    const fdl_group* group, const ExtremeFeature* feature, size_t row
) noexcept nogil:
    return row * group.row_stride + feature.index * group.run


cdef inline double read(const ExtremeFeatures* extreme, const char* array, size_t i) noexcept nogil:
    return value_at(Vector(<char*>array, itemsize_of(extreme.precision), extreme.precision), i)


# The formulas

cdef inline long double standardized(
    const fdl_group* group, const ExtremeFeature* feature, long double x
) noexcept nogil:
    return (x - group.mean[feature.index] - group.residual[feature.index]) * feature.r


cdef inline long double y_before_relu(
    const fdl_group* group, const ExtremeFeature* feature, long double x_hat
) noexcept nogil:
    return group.gamma[feature.index] * x_hat + group.beta[feature.index]


cdef inline long double masked(
    const fdl_group* group, const ExtremeFeature* feature, long double x_hat, long double value
) noexcept nogil:
    """`value`, or 0 where the ReLU gives 0."""
    return 0 if group.relu and y_before_relu(group, feature, x_hat) <= 0 else value


cdef inline long double output_at(
    const ExtremeFeatures* extreme, const ExtremeFeature* feature, const fdl_block* block, size_t i
) noexcept nogil:
    cdef const fdl_group* group = extreme.group
    cdef long double x_hat = standardized(group, feature, read(extreme, block.x, i))
    if not block.dy:
        return masked(group, feature, x_hat, y_before_relu(group, feature, x_hat))
    cdef long double dy = masked(group, feature, x_hat, read(extreme, block.dy, i))
    if not group.frozen:
        dy = dy - feature.dbeta_per_value - x_hat * feature.dgamma_per_value
    return group.gamma[feature.index] * feature.r * dy
