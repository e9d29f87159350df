# The declarations of src_c/dense/, whose headers document them.
from libc.stdint cimport uint64_t

from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    ctypedef enum fdl_activation_kind:
        FDL_IDENTITY, FDL_RELU, FDL_TANH, FDL_SIGMOID

    ctypedef enum fdl_loss_kind:
        FDL_SOFTMAX, FDL_BINARY, FDL_SQUARED, FDL_POISSON

    enum:
        FDL_MAX_BIAS_COLUMNS

    ctypedef struct fdl_activation:
        fdl_activation_kind kind
        char* values
        char* gradient
        char* bias
        size_t rows, width
        double dropout
        uint64_t key

    ctypedef struct fdl_loss:
        fdl_loss_kind kind
        char* outputs
        const char* targets
        const char* weights
        size_t width
        double scale
        const char* gains
        const double* units

    ctypedef struct fdl_dense_loops:
        void (*activate)(const fdl_activation*, size_t, size_t) noexcept nogil
        void (*backward)(const fdl_activation*, size_t, size_t) noexcept nogil
        double (*loss)(const fdl_loss*, size_t, size_t) noexcept nogil

    const fdl_dense_loops* fdl_dense_loops_of(const fdl_isa* isa, int precision)
