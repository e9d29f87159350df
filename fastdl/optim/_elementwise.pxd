from cpython.object cimport PyObject
from numpy cimport ndarray

from fastdl.optim._loops cimport FDL_OPERANDS, fdl_scalars
from fastdl.optim._tiling cimport Tiling


# A parameter with its gradient and state.
cdef struct Tensor:
    char* data[<int>FDL_OPERANDS]
    size_t size  # Values, each tile counting as full. 0 leaves the tensor alone.
    size_t start  # Its place in the job, which lays all tensors end to end.
    int precision, grad_precision
    Tiling* tiling  # NULL where all arrays are one packed run.
    fdl_scalars scalars


# The norm is peak * sqrt(squares).
cdef struct Measure:
    double peak, squares
    double float32_peak  # Among the gradients of float32 parameters.


cdef ndarray readable_floats(object value, str name, ndarray param)
cdef ndarray checked_state(object value, str name, ndarray param)
cdef int describe(Tensor* tensor, PyObject** arrays) except -1
cdef void forget(Tensor* tensors, size_t count) noexcept
cdef Measure measure(Tensor* tensors, size_t count) noexcept
cdef void update(Tensor* tensors, size_t count, int formula) noexcept
