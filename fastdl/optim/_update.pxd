from numpy cimport ndarray

from fastdl._core.overlap cimport OverlapCheck
from fastdl.optim._elementwise cimport Tensor
from fastdl.optim._rules cimport Rule


cdef ndarray readable_gradient(object value, str name, ndarray param)
cdef void add_operands(
    OverlapCheck* check, const Tensor* tensor, Py_ssize_t owner, int checked_operands,
    bint gradient_may_alias,
) noexcept
cdef double take_step(
    Tensor* tensors, size_t count, Rule rule, double lr, double max_grad_norm, tuple names
) except? -1
cdef void set_scalars(Tensor* tensors, size_t count, Rule rule, double lr) noexcept nogil
