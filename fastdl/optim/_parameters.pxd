from numpy cimport ndarray

from fastdl._core.overlap cimport OverlapCheck
from fastdl._core.tree cimport Tree
from fastdl.optim._elementwise cimport Tensor


cdef class ParameterSet:
    cdef readonly Tree _tree
    cdef public object _params
    cdef Py_ssize_t _count
    cdef readonly tuple _templates  # The parameters' shapes and dtypes, as arrays without memory.

    # An input is what a parameter is updated from: a gradient, or a value to average.
    cdef str _input_root
    cdef tuple _names, _input_names

    # These hold something only during a call.
    cdef bint _busy
    cdef list _arrays, _inputs
    cdef Tensor* _tensors
    cdef OverlapCheck _overlap_check

    cdef ndarray _checked_parameter(self, object value, Py_ssize_t k)
    cdef int _check_initialized(self) except -1
    cdef int _acquire(self) except -1
    cdef void _release(self) noexcept
    cdef int _describe(self, object inputs, tuple state) except -1
    cdef int _refuse_overlaps(self) except -1
