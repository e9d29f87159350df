cimport numpy as cnp
from numpy cimport ndarray

from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64
from fastdl._core.views cimport MAX_DIMS


cdef extern from "numpy/arrayobject.h":
    object PyArray_View(ndarray, void*, void*)


cpdef ndarray any_array(object value, str name)
cpdef ndarray real_array(object value, str name)
cpdef ndarray as_floats(object value, str name)
cdef ndarray writable_array(object value, str name)
cdef ndarray updatable_floats(object value, str name)
cdef ndarray writable_floats(object value, str name)
cpdef int check_shape(ndarray array, str name, ndarray expected, str expected_name) except -1
cdef int check_dtype(ndarray array, str name, ndarray expected, str expected_name) except -1
cdef ndarray check_packed(
    object value, str name, int typenum, Py_ssize_t rows, Py_ssize_t columns, bint written
)
cdef int axis_of(object array, int ndim, object axis, str name) except -1
cpdef cnp.dtype float_dtype(object dtype)
cdef int float_type(ndarray array) noexcept
cdef void memory_order(ndarray array, int* axes) noexcept
cdef bint is_dense(ndarray array, const int* axes) noexcept


cdef inline bint has_native_floats(ndarray array) noexcept:
    """Whether its values are float32 or float64 in native byte order. They may be unaligned."""
    return (
        cnp.PyArray_TYPE(array) in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
        and cnp.PyArray_ISNOTSWAPPED(array)
    )


cdef inline bint is_native_float(ndarray array) noexcept:
    """Whether every loop can read it without a copy: its values are native floats, and aligned."""
    return has_native_floats(array) and cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_ALIGNED)


cdef inline int precision_of(ndarray array) noexcept:
    return FDL_FLOAT32 if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 else FDL_FLOAT64


cdef inline ndarray view_of(ndarray array):
    """A view that keeps its shape and dtype, whatever is later assigned to the array's."""
    return <ndarray>PyArray_View(array, NULL, NULL)
