"""Activations, dropout and losses, in place on a network's own C-ordered buffers."""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t, uint64_t
from numpy cimport ndarray

from fastdl._core.arrays cimport check_packed, precision_of, writable_floats
from fastdl._core.loops cimport ceil_div
from fastdl._core.runtime cimport Task, isa, parallel, release_gil, restore_gil
from fastdl._core.scalars cimport check_below_one
from fastdl.dense._loops cimport (
    FDL_BINARY,
    FDL_IDENTITY,
    FDL_MAX_BIAS_COLUMNS,
    FDL_POISSON,
    FDL_RELU,
    FDL_SIGMOID,
    FDL_SOFTMAX,
    FDL_SQUARED,
    FDL_TANH,
    fdl_activation,
    fdl_dense_loops,
    fdl_dense_loops_of,
    fdl_loss,
)

cnp.import_array()

cdef dict ACTIVATIONS = {
    "identity": FDL_IDENTITY, "relu": FDL_RELU, "tanh": FDL_TANH, "sigmoid": FDL_SIGMOID
}
cdef dict LOSSES = {
    "cross_entropy": FDL_SOFTMAX,
    "binary_cross_entropy": FDL_BINARY,
    "squared_error": FDL_SQUARED,
    "poisson": FDL_POISSON,
}

cdef enum:
    CHUNK_VALUES = 8192
    MAX_CHUNKS = 64


cdef struct LayerJob:
    const fdl_dense_loops* loops
    fdl_activation activation
    fdl_loss loss
    size_t total, chunk_size  # In rows, or in columns going backward.
    double losses[MAX_CHUNKS]


cdef void activate_chunk(void* context, size_t chunk) noexcept nogil:
    cdef const LayerJob* job = <const LayerJob*>context
    cdef size_t first = chunk * job.chunk_size
    job.loops.activate(&job.activation, first, min(first + job.chunk_size, job.total))


cdef void backward_chunk(void* context, size_t chunk) noexcept nogil:
    cdef const LayerJob* job = <const LayerJob*>context
    cdef size_t first = chunk * job.chunk_size
    job.loops.backward(&job.activation, first, min(first + job.chunk_size, job.total))


cdef void loss_chunk(void* context, size_t chunk) noexcept nogil:
    cdef LayerJob* job = <LayerJob*>context
    cdef size_t first = chunk * job.chunk_size
    job.losses[chunk] = job.loops.loss(&job.loss, first, min(first + job.chunk_size, job.total))


cdef ndarray plan_job(LayerJob* job, object values):
    """Checks the matrix that a job works on, and cuts it into chunks of rows."""
    cdef ndarray matrix = writable_floats(values, "values")
    if matrix.ndim != 2 or not cnp.PyArray_ISCARRAY(matrix) or not matrix.shape[1]:
        raise ValueError("values must be a C-ordered matrix with columns")
    job.loops, job.total = fdl_dense_loops_of(isa(), precision_of(matrix)), matrix.shape[0]
    job.chunk_size = max(ceil_div(CHUNK_VALUES, matrix.shape[1]), ceil_div(job.total, MAX_CHUNKS))
    return matrix


cdef char* data_of(
    object value, str name, ndarray like, Py_ssize_t rows, Py_ssize_t columns, bint written=False
) except? NULL:
    """The address of an optional array, which must have the dtype of `like`. NULL for None."""
    if value is None:
        return NULL
    return check_packed(value, name, cnp.PyArray_TYPE(like), rows, columns, written).data


cdef size_t run(Task task, LayerJob* job, ndarray matrix) noexcept:
    cdef size_t chunks = ceil_div(job.total, job.chunk_size)
    cdef size_t traffic = 2 * cnp.PyArray_NBYTES(matrix)
    cdef PyThreadState* state = release_gil(traffic)
    parallel(task, job, chunks, traffic, False)
    restore_gil(state)
    return chunks


cdef fdl_activation describe_activation(ndarray h, str kind, object dropout, uint64_t key) except *:
    cdef double rate = check_below_one(dropout, "dropout")
    return fdl_activation(ACTIVATIONS[kind], h.data, NULL, NULL, h.shape[0], h.shape[1], rate, key)


def activate(z, bias, str kind, dropout=0.0, uint64_t key=0):
    """z ← dropout(activation(z + bias))"""
    cdef LayerJob job
    cdef ndarray matrix = plan_job(&job, z)
    job.activation = describe_activation(matrix, kind, dropout, key)
    job.activation.bias = data_of(bias, "a bias", matrix, -1, matrix.shape[1])
    run(activate_chunk, &job, matrix)


def activate_backward(ndarray dh not None, h, dbias, str kind, dropout=0.0, uint64_t key=0):
    """dh ← dz, given the h that `activate` made with the same key. Overwrites dbias."""
    cdef LayerJob job
    cdef ndarray matrix = plan_job(&job, h)
    job.activation = describe_activation(matrix, kind, dropout, key)
    job.activation.bias = data_of(dbias, "dbias", matrix, -1, matrix.shape[1], True)
    job.activation.gradient = data_of(dh, "dh", matrix, matrix.shape[0], matrix.shape[1], True)
    job.total, job.chunk_size = matrix.shape[1], FDL_MAX_BIAS_COLUMNS
    run(backward_chunk, &job, matrix)


def softmax(z):
    """z ← its rows' probabilities"""
    cdef LayerJob job
    cdef ndarray matrix = plan_job(&job, z)
    job.loss = fdl_loss(
        kind=FDL_SOFTMAX, outputs=matrix.data, targets=NULL, weights=NULL, width=matrix.shape[1],
        scale=1, gains=NULL, units=NULL,
    )
    run(loss_chunk, &job, matrix)


def loss_and_gradient(
    z, ndarray targets not None, weights, str kind, double scale, gains=None, units=None
):
    """Returns scale·Σ weight·loss over the rows, and overwrites z with its gradient.

    src_c/dense/activations.h explains `gains` and `units`.
    """
    cdef LayerJob job
    cdef ndarray matrix = plan_job(&job, z)
    cdef Py_ssize_t rows = matrix.shape[0], width = matrix.shape[1], row
    cdef double total = 0
    cdef size_t chunk
    job.loss = fdl_loss(
        kind=LOSSES[kind], outputs=matrix.data, targets=targets.data,
        weights=data_of(weights, "weights", matrix, -1, rows), width=width,
        scale=scale, gains=data_of(gains, "gains", matrix, -1, width), units=NULL,
    )
    if units is not None:
        job.loss.units = <double*>check_packed(
            units, "units", cnp.NPY_FLOAT64, -1, width, False
        ).data
    if job.loss.kind == FDL_SOFTMAX:
        check_packed(targets, "labels", cnp.NPY_INT64, -1, rows, False)
        for row in range(rows):
            if not 0 <= (<int64_t*>targets.data)[row] < width:
                raise IndexError(f"label {targets[row]} is out of range for {width} classes")
    else:
        data_of(targets, "targets", matrix, rows, width)
    for chunk in range(run(loss_chunk, &job, matrix)):
        total += job.losses[chunk]
    return total
