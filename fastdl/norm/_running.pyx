"""Adds a batch's statistics to a layer's running ones."""

cimport numpy as cnp
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport fabs

from fastdl._core.arrays cimport precision_of, writable_array
from fastdl._core.loops cimport FDL_FLOAT32
from fastdl.norm._batchnorm cimport Saved
from fastdl.norm._normalize cimport MEAN, VAR
from fastdl.norm._vector cimport Vector, set_value_at, value_at

cnp.import_array()


# One statistic's update: running = old_weight * running + batch_weight * batch.
cdef struct Update:
    Vector running
    const double* batch
    double old_weight, batch_weight


def accumulate(
    Saved saved not None,
    running_mean,
    running_var,
    double old_weight,
    double batch_weight,
    bint unbiased=True,
    bint check_finite=True,
):
    """Sets running = old_weight * running + batch_weight * batch, for both statistics or neither.

    Args:
        saved: From the batch's forward pass.
        running_mean: Updated in place, whatever its stride and alignment.
        running_var: Likewise.
        unbiased: Whether the batch's variance is first multiplied by n/(n - 1).
        check_finite: Whether a result that is not finite raises FloatingPointError.
    """
    cdef Py_ssize_t features = saved.table.shape[1], k
    cdef const double* table = <const double*>saved.table.data
    cdef Update mean, var
    mean.running = writable_vector(running_mean, "the running mean", features)
    var.running = writable_vector(running_var, "the running variance", features)
    mean.batch = table + <int>MEAN * features
    var.batch = table + <int>VAR * features
    mean.old_weight = var.old_weight = old_weight
    mean.batch_weight = var.batch_weight = batch_weight
    if unbiased and saved.count > 1:
        var.batch_weight *= saved.count / (saved.count - 1.0)
    if check_finite:
        for k in range(features):
            if not (stays_finite(mean, k) and stays_finite(var, k)):
                raise FloatingPointError(
                    f"feature {k} has mean {mean.batch[k]:.3g} and variance {var.batch[k]:.3g} in "
                    f"this batch, which would not leave its {running_mean.dtype} running "
                    "statistics finite; they are unchanged"
                )
    for k in range(features):
        set_value_at(mean.running, k, updated_value(mean, k))
        set_value_at(var.running, k, updated_value(var, k))


cdef inline double updated_value(Update update, Py_ssize_t k) noexcept:
    return update.old_weight * value_at(update.running, k) + update.batch_weight * update.batch[k]


cdef inline bint stays_finite(Update update, Py_ssize_t k) noexcept:
    cdef double limit = FLT_MAX if update.running.precision == FDL_FLOAT32 else DBL_MAX
    return fabs(updated_value(update, k)) <= limit


cdef Vector writable_vector(object value, str name, Py_ssize_t features) except *:
    cdef cnp.ndarray array = writable_array(value, name)
    if (
        cnp.PyArray_TYPE(array) not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
        or cnp.PyArray_ISBYTESWAPPED(array)
    ):
        raise TypeError(
            f"{name} is written in place, so it must be float32 or float64 in native byte order, "
            f"not {array.dtype}"
        )
    if array.ndim != 1 or array.shape[0] != features:
        raise ValueError(f"x has {features} features, but {name} has shape {value.shape}")
    return Vector(array.data, array.strides[0], precision_of(array))
