"""Draws an array of weights whose variance follows from its fans."""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.math cimport sqrt
from numpy cimport ndarray

from fastdl._core.arrays cimport MAX_DIMS, float_dtype, precision_of
from fastdl._core.loops cimport ceil_div
from fastdl._core.outputs cimport new_output
from fastdl._core.runtime cimport isa, parallel, release_gil, restore_gil
from fastdl._core.scalars cimport check_integer
from fastdl.init._loops cimport fdl_draw, fdl_draw_loops, fdl_draw_loops_of

import numpy as np

cnp.import_array()

cdef enum:
    CHUNK_VALUES = 8192
    # Drawing a value takes about as long as moving this many bytes.
    VALUE_COST = 32


cdef struct Job:
    const fdl_draw_loops* loops
    fdl_draw draw
    size_t size


cdef void run_chunk(void* context, size_t chunk) noexcept nogil:
    cdef const Job* job = <const Job*>context
    job.loops.fill(&job.draw, chunk * CHUNK_VALUES, min((chunk + 1) * CHUNK_VALUES, job.size))


cpdef (int, int) weight_axes(int ndim, object layout) except *:
    """The axes of a weight array's inputs and outputs."""
    if layout not in ("out_in", "in_out"):
        raise ValueError(f'layout must be "out_in" or "in_out", not {layout!r}')
    if ndim < 2:
        raise ValueError(f"weights have 2 or more dimensions, not {ndim}; biases start at 0")
    if layout == "out_in":
        return 1, 0
    return ndim - 2, ndim - 1


def draw(double in_share, double out_share, shape, layout, distribution, rng, dtype):
    """The variance is 1 / (in_share * fan_in + out_share * fan_out)."""
    cdef list lengths = list(shape) if hasattr(shape, "__iter__") else [shape]
    cdef cnp.npy_intp sizes[MAX_DIMS]
    cdef int axes[MAX_DIMS]
    cdef int ndim = len(lengths), inputs, outputs, k
    cdef Job job
    if ndim > MAX_DIMS:
        raise ValueError(f"shape has {ndim} dimensions, which no array can have")
    for k in range(ndim):
        sizes[k], axes[k] = check_integer(lengths[k], "a length in shape", 1), k
    inputs, outputs = weight_axes(ndim, layout)
    if distribution not in ("normal", "uniform"):
        raise ValueError(f'distribution must be "normal" or "uniform", not {distribution!r}')
    cdef ndarray weights = new_output(ndim, sizes, axes, float_dtype(dtype))
    job.loops, job.size = fdl_draw_loops_of(isa(), precision_of(weights)), cnp.PyArray_SIZE(weights)
    job.draw = fdl_draw(
        weights.data,
        np.random.default_rng(rng).bit_generator.random_raw(),
        1 / sqrt(job.size * (in_share / sizes[outputs] + out_share / sizes[inputs])),
        distribution == "normal",
    )
    cdef PyThreadState* state = release_gil(job.size * VALUE_COST)
    parallel(run_chunk, &job, ceil_div(job.size, CHUNK_VALUES), job.size * VALUE_COST, False)
    restore_gil(state)
    return weights
