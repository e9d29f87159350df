# The C declarations of src_c/loops.h, which documents them.
from libc.stdint cimport int64_t, uint64_t


cdef extern from "platform/cpu.h":
    enum:
        CACHE_LINE

cdef extern from "loops.h" nogil:
    enum:
        FDL_FLOAT32, FDL_FLOAT64

    enum:
        FDL_SGD, FDL_RMSPROP, FDL_ADAM, FDL_AVERAGE

    enum:
        FDL_PARAM, FDL_GRAD, FDL_STATE, FDL_OPERANDS

    ctypedef struct fdl_scalars:
        double grad_scale, weight_decay, shrink, keep1, take1, keep2, take2
        double nesterov_velocity, nesterov_grad, eps_inside, root_scale, eps, rate

    ctypedef struct fdl_norm:
        double peak, squares

    ctypedef void (*fdl_update_loop)(const fdl_scalars*, char**, size_t) noexcept nogil

    ctypedef struct fdl_optim_loops:
        fdl_update_loop* update
        fdl_norm (*norm)(const char*, size_t) noexcept nogil
        int vector_bytes

    enum:
        FDL_TILE_BYTES

    ctypedef struct fdl_tile:
        char* data
        Py_ssize_t row_stride, column_stride
        size_t rows, columns

    ctypedef void (*fdl_pack_loop)(char*, const fdl_tile*) noexcept nogil

    ctypedef struct fdl_tile_loops:
        fdl_pack_loop* pack
        void (*unpack)(const char*, const fdl_tile*) noexcept nogil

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

    ctypedef struct fdl_rows:
        size_t source_rows
        Py_ssize_t source_stride, target_stride
        size_t cells, cell_bytes
        Py_ssize_t source_cell_stride, target_cell_stride
        bint prefetching, streaming

    ctypedef struct fdl_gather_loops:
        void (*gather)(
            const fdl_rows*, char*, const char*, const int64_t*, size_t, size_t
        ) noexcept nogil
        bint (*in_range)(const int64_t*, size_t, size_t) noexcept nogil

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

    ctypedef struct fdl_dense_loops:
        void (*activate)(const fdl_activation*, size_t, size_t) noexcept nogil
        void (*backward)(const fdl_activation*, size_t, size_t) noexcept nogil
        double (*loss)(const fdl_loss*, size_t, size_t) noexcept nogil

    ctypedef struct fdl_draw:
        char* values
        uint64_t state
        double deviation
        bint normal

    ctypedef struct fdl_draw_loops:
        void (*fill)(const fdl_draw*, size_t, size_t) noexcept nogil

    ctypedef struct fdl_isa:
        const char* name
        const fdl_optim_loops** optim
        const fdl_batchnorm_loops** batchnorm
        const fdl_feature_loops** features
        const fdl_dense_loops** dense
        const fdl_draw_loops** draw
        const fdl_tile_loops** tile
        const fdl_gather_loops* gather


cdef inline size_t ceil_div(size_t count, size_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline size_t round_up(size_t count, size_t multiple) noexcept nogil:
    return ceil_div(count, multiple) * multiple


cdef inline size_t share_of(size_t total, size_t pieces, size_t multiple) noexcept nogil:
    return min(total, round_up(ceil_div(total, pieces), multiple))


cdef inline size_t even_share(size_t total, size_t most, size_t multiple) noexcept nogil:
    """A size near `most` that cuts `total` into nearly equal pieces."""
    return share_of(total, ceil_div(total, most), multiple)


cdef inline size_t itemsize_of(int precision) noexcept nogil:
    return 4 if precision == FDL_FLOAT32 else 8


cdef inline char* advance(const char* pointer, Py_ssize_t offset) noexcept nogil:
    """Moves a pointer to an optional array: NULL stays NULL."""
    if not pointer:
        return NULL
    return <char*>pointer + offset
