# The declarations of src_c/norm/, whose headers document them.
from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    enum:
        FDL_COEFFICIENTS, FDL_MAX_COLUMNS, FDL_MAX_RUN_FEATURES

    ctypedef struct fdl_group:
        size_t features, run, fold, row_stride
        double count, eps
        bint relu, streaming
        double* gamma
        double* beta
        double* mean
        double* residual
        double* var
        double* sum
        double* dot
        char** by_feature
        char** by_column

    ctypedef struct fdl_block:
        const char* x
        const char* dy
        char* out
        size_t rows, length

    ctypedef struct fdl_batchnorm_loops:
        void (*sums)(const fdl_group*, const fdl_block*, double*, double*) noexcept nogil
        void (*apply)(const fdl_group*, const fdl_block*) noexcept nogil

    ctypedef enum fdl_verdict:
        FDL_SETTLED, FDL_SUM_AGAIN, FDL_OUT_OF_RANGE

    ctypedef struct fdl_feature_loops:
        void (*guess_pivots)(const fdl_group*, const char*, const size_t*, size_t) noexcept nogil
        fdl_verdict (*settle)(const fdl_group*, bint) noexcept nogil
        void (*prepare_forward)(fdl_group*) noexcept nogil
        void (*prepare_backward)(const fdl_group*, bint) noexcept nogil
        void (*merge)(double*, size_t, size_t) noexcept nogil

    const fdl_batchnorm_loops* fdl_batchnorm_loops_of(const fdl_isa* isa, int precision)
    const fdl_feature_loops* fdl_feature_loops_of(const fdl_isa* isa, int precision)
