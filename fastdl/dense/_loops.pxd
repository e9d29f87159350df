# The declarations of src_c/dense/, whose headers document them.
from libc.stdint cimport int64_t, uint64_t

from fastdl._core.loops cimport fdl_isa
from fastdl._core.runtime cimport Task
from fastdl.optim._loops cimport FDL_STATE_SLOTS, fdl_scalars


cdef extern from "dense/product.h" nogil:
    enum:
        FDL_TILE_ROWS, FDL_PRODUCT_SCRATCH_BYTES

    ctypedef struct fdl_range:
        size_t first, end

    ctypedef struct fdl_matrix:
        char* data
        size_t row_stride, column_stride

    ctypedef enum fdl_operand_format:
        FDL_FULL_PRECISION, FDL_BFLOAT16_EMULATED, FDL_BFLOAT16_PAIRS

    ctypedef struct fdl_product:
        size_t rows, columns, depth
        fdl_matrix a, b, c
        fdl_operand_format format

    ctypedef struct fdl_product_loops:
        void (*multiply)(const fdl_product*, fdl_range, fdl_range, char*) noexcept nogil


cdef extern from "dense/layer.h" nogil:
    ctypedef enum fdl_activation:
        FDL_IDENTITY, FDL_RELU, FDL_TANH, FDL_SIGMOID

    ctypedef enum fdl_batchnorm_place:
        FDL_NO_BATCHNORM, FDL_BATCHNORM_BEFORE, FDL_BATCHNORM_AFTER

    enum:
        FDL_WEIGHTS, FDL_BIAS, FDL_GAMMA, FDL_BETA, FDL_LAYER_PARAMS

    ctypedef struct fdl_layer:
        size_t inputs, units
        fdl_activation activation
        fdl_batchnorm_place batchnorm
        double eps
        bint weights_by_unit
        char** params
        char** grads
        char* running_mean
        char* running_var


cdef extern from "dense/inputs.h" nogil:
    ctypedef struct fdl_batch:
        const int64_t* rows
        size_t first_row, size

    ctypedef enum fdl_number_type:
        FDL_UINT8, FDL_UINT16, FDL_UINT32, FDL_UINT64, FDL_INT8, FDL_INT16, FDL_INT32, FDL_INT64
        FDL_HALF, FDL_SINGLE, FDL_DOUBLE, FDL_LONG_DOUBLE

    ctypedef struct fdl_dense_rows:
        const char* data
        Py_ssize_t row_stride, column_stride
        size_t columns
        fdl_number_type type
        bint byte_swapped
        const double* mean
        const double* scale

    ctypedef struct fdl_sparse_rows:
        const char* values
        Py_ssize_t value_stride
        fdl_number_type type
        bint byte_swapped
        const char* columns
        const char* row_starts
        bint wide_indices


cdef extern from "dense/loss.h" nogil:
    ctypedef enum fdl_loss_kind:
        FDL_SOFTMAX, FDL_BINARY, FDL_SQUARED, FDL_POISSON

    ctypedef struct fdl_loss:
        fdl_loss_kind kind
        const char* targets
        const char* weights
        const char* gains
        const double* units

    ctypedef struct fdl_predictions:
        char* values
        int64_t* classes
        double* losses

    ctypedef struct fdl_loss_loops:
        double (*total_weight)(const fdl_loss*, fdl_batch) noexcept nogil


cdef extern from "dense/pieces.h" nogil:
    ctypedef void (*fdl_parallel)(Task, void*, size_t, size_t, bint) noexcept nogil

    size_t fdl_count_pieces(size_t work, size_t most)
    fdl_range fdl_share(size_t total, size_t piece, size_t pieces, size_t multiple)
    void fdl_run_pieces(fdl_parallel, Task, void* context, size_t pieces, size_t work)

    const fdl_product_loops* fdl_product_loops_of(const fdl_isa* isa, int precision)
    const fdl_loss_loops* fdl_loss_loops_of(const fdl_isa* isa, int precision)


cdef extern from "dense/chain.h" nogil:
    ctypedef struct fdl_chain:
        const fdl_isa* isa
        int precision
        fdl_operand_format format
        fdl_parallel parallel
        size_t threads
        fdl_layer* layers
        size_t depth
        fdl_dense_rows dense
        fdl_sparse_rows sparse
        fdl_loss loss
        bint training
        size_t capacity

    ctypedef struct fdl_step:
        fdl_batch batch, next_batch
        double dropout
        const uint64_t* dropout_keys
        double loss_scale
        bint sums_weights

    ctypedef struct fdl_cost:
        double loss, weight_squares

    ctypedef struct fdl_param_update:
        fdl_scalars scalars
        char* state[<int>FDL_STATE_SLOTS]

    ctypedef struct fdl_update:
        int formula
        const fdl_param_update* params
        double running_decay
        bint measures

    size_t fdl_chain_lay_out(fdl_chain*, char* memory)
    fdl_cost fdl_chain_forward(const fdl_chain*, const fdl_step*)
    bint fdl_chain_backward(const fdl_chain*, const fdl_step*)
    void fdl_chain_store_weight_gradients(const fdl_chain*, const fdl_step*)
    double fdl_chain_update(const fdl_chain*, const fdl_step*, const fdl_update*)
    void fdl_chain_update_running_statistics(const fdl_chain*, size_t examples, double decay)


cdef extern from "dense/predict.h" nogil:
    ctypedef struct fdl_prediction:
        size_t rows, next_row, replicas, replica_bytes
        bint has_suspect_input
        size_t first_overflow

    fdl_prediction fdl_plan_prediction(fdl_chain*, size_t rows)
    void fdl_predict_next_rows(const fdl_chain*, fdl_prediction*, const fdl_predictions*, char*)
