from libc.string cimport memcpy

from fastdl._core.loops cimport FDL_FLOAT32


# Floats at equal distances in memory, such as one number per feature.
cdef struct Vector:
    char* data  # NULL for an argument that was not given.
    Py_ssize_t stride  # In bytes.
    int precision


# These two copy bytes, because a vector need not be aligned. Each copy compiles to one move.

cdef inline double value_at(Vector vector, Py_ssize_t index) noexcept nogil:
    cdef const char* address = vector.data + index * vector.stride
    cdef float narrow
    cdef double wide
    if vector.precision == FDL_FLOAT32:
        memcpy(&narrow, address, sizeof(float))
        return narrow
    memcpy(&wide, address, sizeof(double))
    return wide


cdef inline void set_value_at(Vector vector, Py_ssize_t index, double value) noexcept nogil:
    cdef char* address = vector.data + index * vector.stride
    cdef float narrow = <float>value
    if vector.precision == FDL_FLOAT32:
        memcpy(address, &narrow, sizeof(float))
    else:
        memcpy(address, &value, sizeof(double))
