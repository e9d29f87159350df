"""The front end of the step for one parameter, whose state the caller holds."""

cimport numpy as cnp
from libc.math cimport INFINITY
from numpy cimport ndarray

from fastdl._core.arrays cimport check_dtype, check_shape, precision_of, updatable_floats
from fastdl._core.overlap cimport (
    Access,
    OverlapCheck,
    Span,
    find_overlaps,
    overlap_error,
    overlapping_pair,
)
from fastdl._core.scalars cimport check_integer, check_non_negative
from fastdl._core.views cimport describe_array
from fastdl.optim._elementwise cimport Tensor, free_tilings, plan_traversal
from fastdl.optim._loops cimport FDL_GRAD, FDL_OPERANDS, FDL_PARAM, FDL_STATE, FDL_STATE_SLOTS
from fastdl.optim._rules cimport Rule
from fastdl.optim._update cimport add_operands, readable_gradient, take_step

cnp.import_array()


def update_one(Rule rule not None, param, grad, tuple state not None, step, lr, weight_decay):
    """Takes one step. `state` has an array, or None, for each of `rule.state_names`."""
    cdef Tensor tensor
    cdef double rate = check_non_negative(lr, "lr")
    cdef int slot
    tensor.weight_decay = check_non_negative(weight_decay, "weight_decay")
    tensor.step = check_integer(step, "step", 1)
    tensor.l2 = 0

    cdef ndarray weights = updatable_floats(param, "param")
    cdef ndarray gradient = readable_gradient(grad, "grad", weights)
    rule.check_eps(precision_of(weights), "param")
    check_shape(gradient, "grad", weights, "param")
    tensor.operands[<int>FDL_PARAM] = describe_array(weights)
    tensor.operands[<int>FDL_GRAD] = describe_array(gradient)
    for slot in range(FDL_STATE_SLOTS):
        name = <str>rule.state_names[slot]
        if name is None:
            tensor.operands[FDL_STATE + slot].data = NULL
        else:
            array = checked_state(state[slot], name, weights)
            tensor.operands[FDL_STATE + slot] = describe_array(array)

    plan_traversal(&tensor)
    try:
        refuse_overlaps(&tensor, rule)
        take_step(&tensor, 1, rule, rate, max_grad_norm=INFINITY, names=("param",))
    finally:
        free_tilings(&tensor, 1)


cdef ndarray checked_state(object value, str name, ndarray param):
    if value is None:
        raise ValueError(f"these settings need the state {name}; pass np.zeros_like(param)")
    cdef ndarray array = updatable_floats(value, name)
    check_shape(array, name, param, "param")
    check_dtype(array, name, param, "param")
    return array


cdef int refuse_overlaps(const Tensor* tensor, Rule rule) except -1:
    cdef Access accesses[<int>FDL_OPERANDS]
    cdef Span spans[2 * <int>FDL_OPERANDS]
    cdef OverlapCheck check = OverlapCheck(
        accesses=&accesses[0], spans=&spans[0], capacity=FDL_OPERANDS, written_count=0,
        read_count=0, sorted_count=0,
    )
    cdef Access* written = NULL
    cdef Access* other = NULL
    add_operands(&check, tensor, owner=0, checked_operands=FDL_OPERANDS, gradient_may_alias=True)
    if not find_overlaps(&check):
        return 0
    overlapping_pair(&check, &written, &other)
    names = ("param", "grad", *rule.state_names)
    raise overlap_error(names[written.role], names[other.role])
