"""The front end of the step for the optimizer classes, which hold nested NumPy arrays."""

cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport INFINITY
from numpy cimport ndarray

from fastdl._core.arrays cimport precision_of
from fastdl._core.scalars cimport check_non_negative, check_positive, check_rate
from fastdl.optim._elementwise cimport Tensor
from fastdl.optim._rules cimport Rule
from fastdl.optim._update cimport take_step

import sys
from functools import partial

import numpy as np

cnp.import_array()

cdef tuple NUMBER_TYPES = (float, int, np.number)


cdef class L2Penalty:
    """The context manager that `Stepper.l2_penalty` returns."""

    cdef list open_penalties, coefficients

    def __enter__(self):
        self.open_penalties.append(self.coefficients)

    def __exit__(self, error_type, error, traceback):
        self.open_penalties.remove(self.coefficients)


cdef class Stepper(ParameterSet):
    """The compiled half of an optimizer. A call through Python would outlast a small step."""

    def __cinit__(self):
        self._penalties = []
        self._watched_dicts = []
        self._pending_links = []
        self._links_are_checked = True

    def _plan_rule(self, Rule rule not None, dict arrays, decays, max_grad_norm):
        """Checks new settings, and returns the change that puts them into effect.

        `arrays` has, for each of the rule's state names, a tuple with an array per parameter.
        """
        limit = INFINITY
        if max_grad_norm is not None:
            limit = check_positive(max_grad_norm, "max_grad_norm")
        for template, name in zip(self._templates, self._names):
            rule.check_eps(precision_of(template), name)
        state = tuple([arrays[name] if name else None for name in rule.state_names])
        decays = np.array(decays, np.float64).reshape(self._count)
        return partial(self._set_rule, rule, state, decays, limit)

    def _set_rule(self, Rule rule not None, tuple state, ndarray decays, double max_grad_norm):
        if self._skip_counts is None:
            self._skip_counts = np.zeros(self._count, np.intp)
        self._rule = rule
        self._state = state
        self._decays = decays
        self._max_grad_norm = max_grad_norm

    def _set_progress(self, lr, Py_ssize_t steps, skipped, grad_norm):
        """`skipped` has, for each parameter, the number of steps in which it had no gradient."""
        self._skip_counts[:] = skipped
        self._lr = lr
        self._steps = steps
        self._grad_norm = grad_norm

    def _state_arrays(self):
        """For each of the rule's state names, the tuple with an array per parameter."""
        if self._rule is None:
            return {}
        return {name: arrays for name, arrays in zip(self._rule.state_names, self._state) if name}

    def _snapshot(self):
        """Copies of the step count, the skipped steps and the state arrays, from one moment."""
        self._acquire()
        try:
            copies = {
                name: [array.copy("K") for array in arrays]
                for name, arrays in self._state_arrays().items()
            }
            return self._steps, self._skip_counts.tolist(), copies
        finally:
            self._release()

    def _apply_exclusively(self, changes):
        """Makes the changes, with no step and no signal handler running in between."""
        self._acquire()
        try:
            for change in changes:
                change()
        finally:
            self._release()

    def _watch(self, list dicts not None, list links not None, bint is_checked):
        self._watched_dicts = dicts
        self._pending_links = links
        self._links_are_checked = is_checked or not (dicts or links)

    def _has_displaced_dict(self):
        """Whether some watched dict is missing from its path."""
        return self._any_dict_is_displaced()

    cdef bint _any_dict_is_displaced(self) except -1:
        for path, watched in self._watched_dicts:
            item = self._params
            try:
                for key in <tuple>path:
                    item = item[key]
            except (LookupError, TypeError):
                return True
            if item is not watched:
                return True
        return False

    cdef int _check_links(self) except -1:
        if not self._links_are_checked or self._any_dict_is_displaced():
            self._repair_links()
        return 0

    @property
    def steps(self):
        """How many steps have been taken."""
        return self._steps

    @property
    def grad_norm(self):
        """The joint norm of the last step's gradients, before clipping.

        It is None unless that step had `check_finite` or `max_grad_norm` set.
        """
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
        return self._rate_at(self._steps)

    cdef double _rate_at(self, Py_ssize_t step) except? -1:
        if type(self._lr) is float:
            return self._lr
        return check_non_negative(self._lr(step), "the rate from the lr schedule")

    def step(self, grads):
        """Updates the parameters in place. If it raises an error, nothing has changed.

        Args:
            grads: The gradients, nested like the parameters. None in place of a gradient, or of a
                branch, leaves those parameters, their state and their step counts as they are.
        """
        self._check_links()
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
        cdef double lr = self._rate_at(self._steps)
        cdef Py_ssize_t* skipped = <Py_ssize_t*>self._skip_counts.data
        cdef Tensor* tensors = self._tensors
        cdef Py_ssize_t k
        self._describe(grads, self._state)
        self._number_the_step()
        for coefficients in self._penalties:
            for k in range(self._count):
                tensors[k].l2 += <double>(<list>coefficients)[k]
        cdef double norm = take_step(
            tensors, self._count, self._rule, lr, self._max_grad_norm, self._names
        )
        measured = self._rule.check_finite or self._max_grad_norm < INFINITY
        self._grad_norm = norm if measured else None
        self._steps += 1
        for k in range(self._count):
            skipped[k] += self._inputs[k] is None
        return 0

    cdef void _number_the_step(self) noexcept nogil:
        """Gives each tensor its step count and its weight decay for the next step."""
        cdef const double* decays = <double*>self._decays.data
        cdef const Py_ssize_t* skipped = <Py_ssize_t*>self._skip_counts.data
        cdef Py_ssize_t k
        for k in range(self._count):
            self._tensors[k].step = self._steps + 1 - skipped[k]
            self._tensors[k].weight_decay = decays[k]
            self._tensors[k].l2 = 0

    cdef bint _can_fuse(self, size_t steps) except -1:
        """Whether the next steps can update each part of a parameter without the other parts."""
        return (
            self._rule is not None
            and self._max_grad_norm == INFINITY
            and not self._penalties
            and <size_t>(PY_SSIZE_T_MAX - self._steps) >= steps
        )

    cdef int _begin_fused_steps(self, object grads) except -1:
        """Checks the parameters as `step` does, and describes them in `_tensors`."""
        self._check_links()
        self._acquire()
        try:
            return self._describe(grads, self._state)
        except BaseException:
            self._release()
            raise

    cdef ndarray _next_rates(self, size_t steps):
        cdef ndarray rates = np.empty(steps)
        cdef size_t i
        for i in range(steps):
            (<double*>rates.data)[i] = self._rate_at(self._steps + i)
        return rates

    cdef void _end_fused_steps(self, object grad_norm) noexcept:
        """Takes the norm of the last step's gradients, or None to keep the one before."""
        if grad_norm is not None:
            self._grad_norm = grad_norm if self._rule.check_finite else None
        self._release()
