from numpy cimport ndarray

from fastdl.norm._normalize cimport Vector


# The rank and dtype of a per-feature array, which its gradient takes too.
cdef struct Form:
    int ndim, typenum


cdef class Saved:
    cdef ndarray x, table
    cdef int axis
    cdef double eps
    cdef bint relu, frozen
    cdef Form gamma_form, beta_form
    cdef readonly Py_ssize_t count

    cdef ndarray row(self, int index)
    cdef ndarray room_for_gradient(self, ndarray array, Form form, Vector* vector)
