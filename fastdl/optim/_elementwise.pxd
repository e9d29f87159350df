from fastdl._core.views cimport View
from fastdl.optim._loops cimport FDL_OPERANDS, fdl_scalars
from fastdl.optim._tiling cimport Tiling


# A parameter with its gradient and state. The arithmetic has the parameter's precision.
cdef struct Tensor:
    # The caller fills these in. All operands have one shape, but each has its own strides.
    View operands[<int>FDL_OPERANDS]
    Py_ssize_t step  # Counts from 1.
    double weight_decay, l2

    fdl_scalars scalars
    Tiling* tiling  # NULL if the operands are contiguous, in the same order and precision.
    size_t size  # In values, with each tile counting as full. 0 leaves the tensor alone.
    size_t start  # Its position in the job, which lays all tensors end to end.


# The norm of some gradients is peak * sqrt(squares), a form that cannot overflow.
cdef struct GradientNorm:
    double peak  # The largest magnitude.
    double squares  # The sum of (value / peak)².
    double float32_peak  # The largest magnitude among the gradients of float32 parameters.


cdef int plan_traversal(Tensor* tensor) except -1
cdef void free_tilings(Tensor* tensors, size_t count) noexcept
cdef GradientNorm gradient_norm(Tensor* tensors, size_t count) noexcept
cdef void apply_formula(Tensor* tensors, size_t count, int formula) noexcept
