"""Adds a batch's statistics to a layer's running ones."""

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport fabs
from numpy cimport import_array, ndarray

from fastdl._core.arrays cimport precision_of, writable_floats
from fastdl._core.loops cimport FDL_FLOAT32
from fastdl.norm._batchnorm cimport Saved
from fastdl.norm._normalize cimport Vector, value_at

import_array()


def accumulate(
    Saved saved not None, means, variances, double keep, double take, bint unbiased,
    bint check_finite=True,
):
    """running = keep * running + take * batch, for both statistics or for neither."""
    cdef ndarray mean_array = writable_floats(means, "the running mean")
    cdef ndarray var_array = writable_floats(variances, "the running variance")
    cdef Py_ssize_t features = saved.table.shape[1], k
    cdef Vector running[2]
    cdef double[2] takes = [take, take]
    cdef const double* batch = <const double*>saved.table.data
    cdef double value, limit
    cdef char* address
    cdef int row, writing
    running[0], running[1] = vector_of(mean_array, features), vector_of(var_array, features)
    if unbiased and saved.count > 1:
        takes[1] *= saved.count / (saved.count - 1.0)
    for writing in range(0 if check_finite else 1, 2):
        for row in range(2):  # MEAN, then VAR.
            limit = FLT_MAX if running[row].precision == FDL_FLOAT32 else DBL_MAX
            for k in range(features):
                value = keep * value_at(running[row], k) + takes[row] * batch[row * features + k]
                address = running[row].data + k * running[row].stride
                if not writing and not fabs(value) <= limit:
                    raise FloatingPointError(
                        f"feature {k} has mean {batch[k]:.3g} and variance "
                        f"{batch[features + k]:.3g} in this batch, which would not leave its "
                        f"{mean_array.dtype} running statistics finite; they are unchanged"
                    )
                if writing and running[row].precision == FDL_FLOAT32:
                    (<float*>address)[0] = value
                elif writing:
                    (<double*>address)[0] = value


cdef Vector vector_of(ndarray array, Py_ssize_t features) except *:
    if array.ndim != 1 or array.shape[0] != features:
        raise ValueError(
            f"x has {features} features, but the running statistics have shape "
            f"{(<object>array).shape}"
        )
    return Vector(array.data, array.strides[0], precision_of(array))
