"""The optimizer step, which three front ends share.

`_single` serves the update functions, `_step` the optimizer classes, and `_tensors` the tensors of
other libraries. Each front end goes through the same stages, and only the last one writes.

1. It checks its arguments, and fills in a `Tensor` for each parameter.
2. It calls `plan_traversal` and `add_operands` on each tensor, and then `find_overlaps`.
3. It calls `take_step`, and afterwards `free_tilings`.
"""

cimport numpy as cnp
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY, isfinite, sqrt

from fastdl._core.arrays cimport has_native_floats, real_array
from fastdl._core.overlap cimport add_access
from fastdl._core.views cimport View, same_elements
from fastdl.optim._elementwise cimport GradientNorm, apply_formula, gradient_norm
from fastdl.optim._loops cimport FDL_GRAD

import numpy as np

cnp.import_array()


cdef ndarray readable_gradient(object value, str name, ndarray param):
    """The array itself if the loops can read it, or else a copy in the parameter's dtype."""
    if cnp.PyArray_CheckExact(value) and has_native_floats(<ndarray>value):
        return <ndarray>value
    cdef ndarray array = real_array(value, name)
    if has_native_floats(array):
        return array
    with np.errstate(over="ignore"):
        return array.astype(param.dtype)


cdef void add_operands(
    OverlapCheck* check, const Tensor* tensor, Py_ssize_t owner, int checked_operands,
    bint gradient_may_alias,
) noexcept:
    """Adds the tensor's first `checked_operands` operands to an overlap check.

    With `gradient_may_alias`, the gradient may be the very same view as its parameter or state.
    That is safe, because the loops read each value of the gradient before they write there.
    """
    cdef const View* gradient = &tensor.operands[<int>FDL_GRAD]
    cdef const View* view
    cdef bint check_gradient = gradient.data != NULL
    cdef int operand
    for operand in range(checked_operands):
        view = &tensor.operands[operand]
        if operand == FDL_GRAD or not view.data:
            continue
        add_access(check, view, written=True, owner=owner, role=operand)
        if gradient_may_alias and same_elements(view, gradient):
            check_gradient = False
    if check_gradient:
        add_access(check, gradient, written=False, owner=owner, role=FDL_GRAD)


cdef double take_step(
    Tensor* tensors, size_t count, Rule rule, double lr, double max_grad_norm, tuple names
) except? -1:
    """Updates the tensors, or raises with nothing written. `names` are the parameters' names.

    Returns the gradients' norm before clipping, or 0 if there was no need to compute it.
    """
    cdef double norm = 0
    set_scalars(tensors, count, rule, lr)
    if rule.check_finite or max_grad_norm < INFINITY:
        norm = check_and_clip_gradients(tensors, count, names, rule.check_finite, max_grad_norm)
    apply_formula(tensors, count, rule.formula)
    return norm


cdef void set_scalars(Tensor* tensors, size_t count, Rule rule, double lr) noexcept nogil:
    cdef const Tensor* previous = NULL
    cdef Tensor* tensor
    cdef size_t k
    for k in range(count):
        tensor = &tensors[k]
        if not tensor.size:
            continue
        # Adam's scalars take two calls of pow, and neighbouring tensors usually share them.
        if previous and same_settings(tensor, previous):
            tensor.scalars = previous.scalars
        else:
            tensor.scalars = rule.scalars(lr, tensor.weight_decay, tensor.step)
            tensor.scalars.weight_decay += tensor.l2
        previous = tensor


cdef inline bint same_settings(const Tensor* a, const Tensor* b) noexcept nogil:
    return a.step == b.step and a.weight_decay == b.weight_decay and a.l2 == b.l2


cdef inline bint squares_are_finite(GradientNorm gradients, double clip_factor) noexcept:
    return (
        gradients.peak * clip_factor <= sqrt(DBL_MAX)
        and gradients.float32_peak * clip_factor <= sqrt(FLT_MAX)
    )


cdef double check_and_clip_gradients(
    Tensor* tensors, size_t count, tuple names, bint check_finite, double max_grad_norm
) except? -1:
    """Returns the gradients' norm. Clipping changes the tensors' scalars, never the gradients."""
    cdef GradientNorm total = gradient_norm(tensors, count), single
    cdef double norm = total.peak * sqrt(total.squares), clip_factor = 1
    cdef size_t k
    if max_grad_norm < INFINITY and not norm <= max_grad_norm:
        # Dividing in two stages works even if `norm` has overflowed.
        clip_factor = max_grad_norm / total.peak / sqrt(total.squares)
        for k in range(count):
            tensors[k].scalars.grad_scale *= clip_factor
    if not check_finite or squares_are_finite(total, clip_factor):
        return norm

    for k in range(count):  # Finds the gradient to name in the error.
        single = gradient_norm(&tensors[k], 1)
        if not isfinite(single.peak):
            fault = "holds NaN or infinity, or overflows the parameter's dtype"
        elif isfinite(total.peak) and not squares_are_finite(single, clip_factor):
            fault = f"holds {single.peak:.3g}, whose square overflows"
        else:
            continue
        raise FloatingPointError(f"the gradient of {names[k]} {fault}; nothing was updated")
    raise FloatingPointError("a gradient changed while it was being checked; nothing was updated")
