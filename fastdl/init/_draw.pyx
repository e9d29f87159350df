"""Draws an array of weights whose variance depends on its fan-in and fan-out."""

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
    TRAFFIC_PER_VALUE = 32


cdef struct DrawJob:
    const fdl_draw_loops* loops
    fdl_draw draw
    size_t size


cdef void run_chunk(void* context, size_t chunk) noexcept nogil:
    cdef const DrawJob* job = <const DrawJob*>context
    cdef size_t first = chunk * CHUNK_VALUES
    job.loops.fill(&job.draw, first, min(first + CHUNK_VALUES, job.size))


cpdef (int, int) weight_axes(int ndim, object layout) except *:
    """The axes of a weight array's inputs and outputs."""
    if layout not in ("out_in", "in_out"):
        raise ValueError(f'layout must be "out_in" or "in_out", not {layout!r}')
    if ndim < 2:
        raise ValueError(f"weights have 2 or more dimensions, not {ndim}; biases start at 0")
    if layout == "out_in":
        return 1, 0
    return ndim - 2, ndim - 1


def draw(shape, layout, distribution, rng, dtype, *, double fan_in_factor, double fan_out_factor):
    """Weights with the variance 1 / (fan_in_factor * fan_in + fan_out_factor * fan_out)."""
    cdef list lengths = list(shape) if hasattr(shape, "__iter__") else [shape]
    cdef cnp.npy_intp sizes[MAX_DIMS]
    cdef int c_order[MAX_DIMS]
    cdef int ndim = len(lengths)
    cdef int axis, input_axis, output_axis
    if ndim > MAX_DIMS:
        raise ValueError(f"shape has {ndim} dimensions, but an array can have at most {MAX_DIMS}")
    for axis in range(ndim):
        sizes[axis] = check_integer(lengths[axis], "a length in shape", 1)
        c_order[axis] = axis
    input_axis, output_axis = weight_axes(ndim, layout)
    if distribution not in ("normal", "uniform"):
        raise ValueError(f'distribution must be "normal" or "uniform", not {distribution!r}')
    cdef ndarray weights = new_output(ndim, sizes, c_order, float_dtype(dtype))

    cdef DrawJob job
    job.loops = fdl_draw_loops_of(isa(), precision_of(weights))
    job.size = cnp.PyArray_SIZE(weights)
    # The fan-in is the size divided by the outputs, and the fan-out is the size over the inputs.
    cdef double inverse_variance = job.size * (
        fan_in_factor / sizes[output_axis] + fan_out_factor / sizes[input_axis]
    )
    job.draw = fdl_draw(
        values=weights.data,
        state=np.random.default_rng(rng).bit_generator.random_raw(),
        deviation=1 / sqrt(inverse_variance),
        normal=distribution == "normal",
    )
    cdef size_t traffic = job.size * TRAFFIC_PER_VALUE
    cdef PyThreadState* thread_state = release_gil(traffic)
    parallel(run_chunk, &job, ceil_div(job.size, CHUNK_VALUES), traffic, backwards=False)
    restore_gil(thread_state)
    return weights
