from libc.stdint cimport int64_t
from numpy cimport ndarray

from fastdl._core.arrays cimport MAX_DIMS


cdef class Source:
    cdef readonly object array
    cdef readonly int axis
    cdef readonly Py_ssize_t rows
    cdef bint is_plain_bytes
    cdef int axes[MAX_DIMS]

    cdef ndarray new_target(self, Py_ssize_t count)
    cdef bint fits(self, ndarray target, Py_ssize_t count) noexcept
    cdef object gather(self, ndarray indices, size_t first, size_t count, ndarray target)
    cdef void copy(self, ndarray target, const int64_t* indices, size_t readable) noexcept
