from libc.string cimport memcpy

from fastdl._core.loops cimport FDL_FLOAT32, fdl_isa
from fastdl.norm._partition cimport Plan


cdef enum Direction:
    FORWARD  # With the statistics of the batch.
    FORWARD_FROZEN
    BACKWARD
    BACKWARD_FROZEN

# The rows of the float64 table that forward leaves for backward.
cdef enum:
    MEAN, VAR, RESIDUAL, GAMMA, BETA, TABLE_ROWS

# One number per feature.
cdef struct Vector:
    char* data  # NULL where it was not given.
    Py_ssize_t stride
    int precision

cdef struct Job:
    Direction direction
    # Packed arrays of shape (rows, features, run). With no `out`, only statistics are taken.
    const char* x
    const char* dy
    char* out
    size_t rows, features, run
    int precision
    double eps
    bint relu
    Vector given[<int>TABLE_ROWS]
    double* table  # NULL to keep none.
    Vector dgamma, dbeta  # Packed.
    # Set by `normalize`.
    Plan plan
    const fdl_isa* loops
    bint out_of_memory, out_of_range


cdef int normalize(Job* job) except -1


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
