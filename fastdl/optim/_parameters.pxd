from numpy cimport ndarray

from fastdl._core.overlap cimport WrittenSet
from fastdl._core.tree cimport Tree
from fastdl.optim._elementwise cimport Tensor


cdef class ParameterSet:
    cdef readonly Tree _tree
    cdef object _params
    cdef tuple _names, _input_names
    cdef str _input_root
    cdef readonly tuple _templates  # Shaped and typed as the parameters, with no memory of their own.
    cdef list _arrays, _inputs  # Filled only during a call.
    cdef WrittenSet _written
    cdef Tensor* _tensors
    cdef Py_ssize_t _count
    cdef bint _busy

    cdef ndarray _checked(self, object value, Py_ssize_t k)
    cdef int _check_initialized(self) except -1
    cdef int _acquire(self) except -1
    cdef void _release(self) noexcept
    cdef int _describe(self, object inputs, tuple state) except -1
