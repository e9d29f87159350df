from numpy cimport ndarray

from fastdl.norm._fingerprint cimport Fingerprint


# The rank and dtype of gamma or beta, which its gradient takes too.
cdef struct GradientType:
    int ndim, typenum


cdef class Saved:
    cdef ndarray x, table
    cdef int axis
    cdef double eps
    cdef bint relu, frozen
    cdef GradientType dgamma_type, dbeta_type
    cdef bint has_fingerprint
    cdef Fingerprint fingerprint
    cdef readonly Py_ssize_t count
