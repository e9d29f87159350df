from numpy cimport ndarray

from fastdl.optim._parameters cimport ParameterSet
from fastdl.optim._rules cimport Rule


cdef class Stepper(ParameterSet):
    cdef Rule _rule
    cdef tuple _state
    cdef object _lr, _grad_norm
    cdef double _max_grad_norm
    cdef ndarray _decays, _skip_counts
    cdef Py_ssize_t _steps
    cdef list _penalties  # The coefficients of each `l2_penalty` block that is open.

    # These keep the parameters linked to the model's arrays: see containers.py and copy_links.py.
    cdef readonly list _watched_dicts, _pending_links
    cdef bint _links_are_checked

    cdef bint _any_dict_is_displaced(self) except -1
    cdef int _check_links(self) except -1
    cdef double _rate_at(self, Py_ssize_t step) except? -1
    cdef int _step(self, object grads) except -1
    cdef void _number_the_step(self) noexcept nogil

    # For a caller that applies the rule itself, to each gradient as it is made.
    cdef bint _can_fuse(self, size_t steps) except -1
    cdef int _begin_fused_steps(self, object grads) except -1
    cdef ndarray _next_rates(self, size_t steps)
    cdef void _end_fused_steps(self, object grad_norm) noexcept
