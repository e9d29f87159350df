cimport numpy as cnp
from numpy cimport ndarray


cdef ndarray new_output(int ndim, const cnp.npy_intp* shape, const int* axes, cnp.dtype dtype)
cdef bint should_stream(size_t footprint) noexcept nogil
