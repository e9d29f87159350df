"""An optimizer's step: check everything, read the gradients once, then update in one pass."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY, isfinite, sqrt
from numpy cimport ndarray

from fastdl._core.arrays cimport check_shape, precision_of, writable_floats
from fastdl._core.overlap cimport check_apart, same_view
from fastdl._core.scalars cimport check_integer, check_non_negative, check_positive, check_rate
from fastdl.optim._elementwise cimport (
    Measure,
    Tensor,
    checked_state,
    describe,
    forget,
    measure,
    readable_floats,
    update,
)
from fastdl.optim._loops cimport FDL_GRAD, FDL_OPERANDS, FDL_PARAM, FDL_STATE, fdl_scalars
from fastdl.optim._parameters cimport ParameterSet
from fastdl.optim._rules cimport Rule

import sys

import numpy as np

cnp.import_array()

cdef tuple NUMBER_TYPES = (float, int, np.number)


cdef inline bint squares_fit(Measure found, double clip) noexcept:
    return found.peak * clip <= sqrt(DBL_MAX) and found.float32_peak * clip <= sqrt(FLT_MAX)


cdef double screen(
    Tensor* tensors, size_t count, tuple names, bint check_finite, double max_grad_norm
) except? -1:
    """Returns the gradients' norm, with the clipping factor folded into the tensors' scalars."""
    cdef Measure found = measure(tensors, count), own
    cdef double norm = found.peak * sqrt(found.squares), clip = 1
    cdef size_t k
    if max_grad_norm < INFINITY and not norm <= max_grad_norm:
        clip = max_grad_norm / found.peak / sqrt(found.squares)  # The norm may have overflowed.
        for k in range(count):
            tensors[k].scalars.grad_scale *= clip
    if not check_finite or squares_fit(found, clip):
        return norm
    for k in range(count):
        own = measure(&tensors[k], 1)
        if not isfinite(own.peak):
            fault = "holds NaN or infinity, or overflows the parameter's dtype"
        elif isfinite(found.peak) and not squares_fit(own, clip):
            fault = f"holds {own.peak:.3g}, whose square overflows"
        else:
            continue
        raise FloatingPointError(f"the gradient of {names[k]} {fault}; nothing was updated")
    raise FloatingPointError("a gradient changed while it was being checked; nothing was updated")


def update_one(Rule rule not None, param, grad, tuple state not None, step, lr, weight_decay):
    """One step of one parameter, whose state the caller holds."""
    cdef fdl_scalars scalars = rule.scalars(
        check_non_negative(lr, "lr"), check_non_negative(weight_decay, "weight_decay"), check_integer(step, "step", 1)
    )
    cdef ndarray weights = writable_floats(param, "param"), array
    cdef ndarray gradient = readable_floats(grad, "grad", weights)
    cdef PyObject* arrays[<int>FDL_OPERANDS]
    cdef Tensor tensor
    cdef str name
    cdef int k, earlier
    rule.check_eps(precision_of(weights), "param")
    check_shape(gradient, "grad", weights, "param")
    if not same_view(weights, gradient):
        check_apart(weights, "param", gradient, "grad")
    arrays[<int>FDL_PARAM], arrays[<int>FDL_GRAD] = <PyObject*>weights, <PyObject*>gradient
    for k in range(FDL_OPERANDS - FDL_STATE):
        name = rule.state_names[k]
        arrays[FDL_STATE + k] = NULL
        if name is None:
            continue
        if state[k] is None:
            raise ValueError(f"these settings need the state {name}; pass np.zeros_like(param)")
        array = checked_state(state[k], name, weights)
        check_apart(array, name, weights, "param")
        if not same_view(array, gradient):
            check_apart(array, name, gradient, "grad")
        for earlier in range(k):
            if arrays[FDL_STATE + earlier]:
                check_apart(array, name, state[earlier], rule.state_names[earlier])
        arrays[FDL_STATE + k] = <PyObject*>array

    describe(&tensor, arrays)
    tensor.scalars = scalars
    try:
        if rule.check_finite:
            screen(&tensor, 1, ("param",), True, INFINITY)
        update(&tensor, 1, rule.formula)
    finally:
        forget(&tensor, 1)


cdef class L2Penalty:
    """The context manager that `Stepper.l2_penalty` returns."""

    cdef list open_penalties, coefficients

    def __enter__(self):
        self.open_penalties.append(self.coefficients)

    def __exit__(self, error_type, error, traceback):
        self.open_penalties.remove(self.coefficients)


cdef class Stepper(ParameterSet):
    """The compiled half of an optimizer. A Python frame would cost more than a small step."""

    cdef Rule _rule
    cdef tuple _state
    cdef object _lr, _grad_norm
    cdef double _max_grad_norm
    cdef ndarray _decays, _skip_counts
    cdef Py_ssize_t _steps
    cdef list _penalties  # The coefficients of each `l2_penalty` block that is open.

    def __cinit__(self):
        self._penalties = []

    def _configure(self, Rule rule not None, tuple state, decays, max_grad_norm, steps, skipped):
        """Takes new settings and counts, all or none. `state` has a tuple or None per slot."""
        cdef double limit = INFINITY
        if max_grad_norm is not None:
            limit = check_positive(max_grad_norm, "max_grad_norm")
        for shape, name in zip(self._templates, self._names):
            rule.check_eps(precision_of(shape), name)
        self._decays = np.array(decays, np.float64).reshape(self._count)
        self._skip_counts = np.array(skipped, np.intp).reshape(self._count)
        self._rule, self._state, self._max_grad_norm, self._steps = rule, state, limit, steps

    @property
    def _skipped(self):
        """Per parameter, the steps for which it had no gradient."""
        return self._skip_counts.tolist()

    @property
    def params(self):
        """The parameters, in the very containers that were given."""
        return self._params

    @property
    def steps(self):
        """How many steps have been taken."""
        return self._steps

    @property
    def grad_norm(self):
        """The last step's global norm before clipping; None unless it checked or clipped."""
        return self._grad_norm

    @property
    def lr(self):
        """The learning rate: a number, or a function of the step count. It can be set."""
        return self._lr

    @lr.setter
    def lr(self, lr):
        self._lr = check_rate(lr, "lr")

    @property
    def current_lr(self):
        """The rate that the next step will use."""
        return self._next_lr()

    cdef double _next_lr(self) except? -1:
        if type(self._lr) is float:
            return self._lr
        return check_non_negative(self._lr(self._steps), "the rate from the lr schedule")

    def step(self, grads):
        """Updates the parameters in place.

        `grads` nests like the parameters. None leaves a parameter, its state and its own step
        count alone. If this raises, nothing has changed.
        """
        self._acquire()
        try:
            self._step(grads)
        finally:
            self._release()

    def l2_penalty(self, coefficients):
        """Returns a context manager, inside which each step applies an L2 penalty.

        The step adds coefficient × parameter to each gradient, after clipping. That is the
        gradient of the penalty coefficient/2 × ‖parameter‖². It comes on top of `weight_decay`
        and of any enclosing block, is never decoupled, and is not part of the saved state.

        Args:
            coefficients: Numbers of at least 0 that nest like the parameters. One number can
                stand for a whole branch.

        Examples:
            >>> params = {"W": np.ones(1), "b": np.ones(1)}
            >>> opt = fastdl.SGD(params, lr=1.0)
            >>> with opt.l2_penalty({"W": 0.25, "b": 0.0}):
            ...     opt.step({"W": [0.0], "b": [0.0]})
            >>> params
            {'W': array([0.75]), 'b': array([1.])}
        """
        cdef L2Penalty penalty = L2Penalty.__new__(L2Penalty)
        cdef list values = [None] * self._count
        cdef Py_ssize_t k
        self._check_initialized()
        self._tree.collect(coefficients, values, "coefficients", NUMBER_TYPES)
        for k in range(self._count):
            values[k] = check_non_negative(values[k], "each of the coefficients")
        penalty.open_penalties = self._penalties
        penalty.coefficients = values
        return penalty

    cdef int _step(self, object grads) except -1:
        if self._rule is None:
            raise RuntimeError(f"this {type(self).__name__} is not initialized")
        if self._steps == PY_SSIZE_T_MAX:
            raise OverflowError(f"the step count has reached its limit of {sys.maxsize}")
        cdef double lr = self._next_lr()
        cdef double* decays = <double*>self._decays.data
        cdef Py_ssize_t* skipped = <Py_ssize_t*>self._skip_counts.data
        cdef Tensor* tensors = self._tensors
        cdef Py_ssize_t k
        self._describe(grads, self._state)
        for k in range(self._count):
            if k and skipped[k] == skipped[k - 1] and decays[k] == decays[k - 1]:
                tensors[k].scalars = tensors[k - 1].scalars
            else:
                tensors[k].scalars = self._rule.scalars(lr, decays[k], self._steps + 1 - skipped[k])
        for coefficients in self._penalties:
            for k in range(self._count):
                tensors[k].scalars.weight_decay += <double>(<list>coefficients)[k]
        if self._rule.check_finite or self._max_grad_norm < INFINITY:
            self._grad_norm = screen(
                tensors, self._count, self._names, self._rule.check_finite, self._max_grad_norm
            )
        else:
            self._grad_norm = None
        update(tensors, self._count, self._rule.formula)
        self._steps += 1
        for k in range(self._count):
            skipped[k] += self._inputs[k] is None
        return 0
