# The declarations of src_c/norm/, whose headers document them.
from libc.stdint cimport int64_t, uint32_t

from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    enum:
        FDL_COEFFICIENTS, FDL_MAX_COLUMNS, FDL_MAX_RUN_FEATURES

    ctypedef struct fdl_group:
        size_t features, run, fold, row_stride
        double count, eps
        bint frozen, relu, streaming, checksum
        double* gamma
        double* beta
        double* mean
        double* residual
        double* var
        double* sum
        double* dot
        int64_t* extreme
        char** by_feature
        char** by_column

    ctypedef struct fdl_block:
        const char* x
        const char* dy
        char* out
        size_t rows, length

    ctypedef struct fdl_batchnorm_loops:
        uint32_t (*sum)(const fdl_group*, const fdl_block*, double*, double*) noexcept nogil
        uint32_t (*write)(const fdl_group*, const fdl_block*) noexcept nogil

    ctypedef enum fdl_statistics_status:
        FDL_ACCURATE, FDL_SUM_AGAIN, FDL_OUT_OF_RANGE

    ctypedef struct fdl_feature_loops:
        void (*guess_pivots)(const fdl_group*, const char*, const size_t*, size_t) noexcept nogil
        fdl_statistics_status (*finalize_statistics)(const fdl_group*, bint) noexcept nogil
        bint (*prepare_forward)(fdl_group*) noexcept nogil
        bint (*prepare_backward)(const fdl_group*, bint) noexcept nogil
        void (*merge)(double*, size_t, size_t) noexcept nogil

    const fdl_batchnorm_loops* fdl_batchnorm_loops_of(const fdl_isa* isa, int precision)
    const fdl_feature_loops* fdl_feature_loops_of(const fdl_isa* isa, int precision)
