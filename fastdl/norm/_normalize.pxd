from libc.stdint cimport uint32_t

from fastdl._core.loops cimport fdl_isa
from fastdl.norm._partition cimport Partition
from fastdl.norm._vector cimport Vector


# The rows of the float64 table that forward saves for backward. It has one column per feature.
# RESIDUAL is what rounding the mean to float64 left out.
cdef enum:
    MEAN, VAR, RESIDUAL, GAMMA, BETA, TABLE_ROWS

# One forward or backward pass.
cdef struct BatchNormJob:
    # Packed arrays of shape (rows, features, run).
    const char* x
    const char* dy  # NULL in the forward direction.
    char* out  # Takes y or dx. If it is NULL, only the statistics are taken.
    size_t rows, features, run
    int precision
    double eps
    bint relu
    bint frozen  # Whether the statistics are given, and not taken from the batch.
    Vector given[<int>TABLE_ROWS]  # Forward's arguments, by their rows in the table.
    double* table  # Forward fills it, unless it is NULL, and backward reads it.
    Vector dgamma, dbeta  # Packed.
    bint overwrites_gradients  # Whether those two hold values that a failure must leave alone.
    # With `takes_checksum`, forward sets `checksum`, and backward must find `expected_checksum`.
    bint takes_checksum
    uint32_t checksum, expected_checksum
    # Set by `normalize`.
    Partition plan
    const fdl_isa* isa
    bint out_of_memory, out_of_range


cdef int normalize(BatchNormJob* job) except -1
