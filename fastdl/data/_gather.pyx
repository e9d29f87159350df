"""Gathers rows along any axis of an array with any strides, without copying the array first."""

cimport cython
cimport numpy as cnp
from cpython.pystate cimport PyThreadState

from fastdl._core.arrays cimport any_array, axis_of, memory_order, writable_array
from fastdl._core.loops cimport CACHE_LINE, ceil_div, round_up
from fastdl._core.outputs cimport new_output, should_stream
from fastdl._core.overlap cimport check_apart
from fastdl._core.runtime cimport isa, parallel, release_gil, restore_gil
from fastdl.data._convert cimport lossless_array
from fastdl.data._loops cimport fdl_gather_loops, fdl_gather_loops_of, fdl_rows

import sys

import numpy as np

cnp.import_array()

cdef enum:
    ITEM_REFCOUNT = 1  # NumPy's flag for a dtype that holds references.
    PREFETCH_FROM_BYTES = 512 << 10  # Prefetching from a smaller source cost more than it saved.
    CHUNK_BYTES = 32 << 10
    # Rows longer than this are cut, so that threads can share even one of them.
    PIECE_BYTES = 256 << 10
    # With fewer rows than this, a call per plane costs more than walking each row across planes.
    FEW_ROWS = 16


cdef struct Axis:
    size_t length
    Py_ssize_t source_stride, target_stride


# A plane is one combination of indices on the axes that `rows` does not cover. The same rows are
# gathered from every plane.
cdef struct GatherJob:
    const fdl_gather_loops* loops
    fdl_rows rows
    char* target
    const char* source
    const int64_t* indices
    size_t count  # The indices to gather.
    size_t readable  # The indices that may be read, including later ones to prefetch.
    int ndim
    Axis axes[MAX_DIMS]  # Fastest first.
    size_t total, chunk_size  # In rows, over all planes.
    size_t piece_bytes, pieces


cdef void run_chunk(void* context, size_t chunk) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>context
    cdef fdl_rows rows = job.rows
    cdef size_t skipped = chunk % job.pieces * job.piece_bytes
    cdef size_t position = chunk // job.pieces * job.chunk_size
    cdef size_t end = min(position + job.chunk_size, job.total)
    cdef size_t plane, row, count
    cdef Py_ssize_t source_offset, target_offset, index
    cdef int k
    rows.cell_bytes = min(job.piece_bytes, rows.cell_bytes - skipped)
    while position < end:
        plane, row = position // job.count, position % job.count
        count = min(job.count - row, end - position)
        source_offset = skipped
        target_offset = skipped + <Py_ssize_t>row * rows.target_stride
        for k in range(job.ndim):
            index, plane = plane % job.axes[k].length, plane // job.axes[k].length
            source_offset += index * job.axes[k].source_stride
            target_offset += index * job.axes[k].target_stride
        job.loops.gather(
            &rows,
            job.target + target_offset,
            job.source + source_offset,
            job.indices + row,
            count,
            job.readable - row,
        )
        position += count


cdef void plan_axes(
    GatherJob* job, ndarray target, ndarray source, int axis, const int* order
) noexcept:
    """Splits the axes into cells, rows and planes.

    A cell is the longest run of bytes that is contiguous in both arrays. The fastest remaining axis
    becomes part of the row if that reads memory more nearly in order. The others form the planes.
    """
    cdef fdl_rows* rows = &job.rows
    cdef Axis current
    cdef Axis* last
    cdef int k
    rows.source_rows, rows.cells = source.shape[axis], 1
    rows.cell_bytes = cnp.PyArray_ITEMSIZE(source)
    rows.source_stride, rows.target_stride = source.strides[axis], target.strides[axis]
    rows.source_cell_stride = rows.target_cell_stride = 0
    job.ndim = 0
    for k in reversed(range(source.ndim)):
        current = Axis(source.shape[order[k]], source.strides[order[k]], target.strides[order[k]])
        if order[k] == axis or current.length == 1:
            continue
        last = job.axes + max(job.ndim - 1, 0)
        if current.source_stride == current.target_stride == <Py_ssize_t>rows.cell_bytes:
            rows.cell_bytes *= current.length
        elif job.ndim and (
            current.source_stride == last.source_stride * <Py_ssize_t>last.length
            and current.target_stride == last.target_stride * <Py_ssize_t>last.length
        ):
            last.length *= current.length
        else:
            job.axes[job.ndim] = current
            job.ndim += 1
    if job.ndim and (
        abs(job.axes[0].source_stride) < abs(rows.source_stride) or job.count < FEW_ROWS
    ):
        rows.cells = job.axes[0].length
        rows.source_cell_stride = job.axes[0].source_stride
        rows.target_cell_stride = job.axes[0].target_stride
        job.ndim -= 1
        for k in range(job.ndim):
            job.axes[k] = job.axes[k + 1]


cpdef bint is_sparse(object value) except -1:
    if cnp.PyArray_Check(value):
        return False
    sparse = sys.modules.get("scipy.sparse")  # If SciPy is not loaded, nothing is sparse.
    return sparse is not None and sparse.issparse(value)


cdef class Source:
    """An array, or a sparse matrix, to take rows from."""

    def __cinit__(self, value, axis, str name):
        if is_sparse(value):
            self.axis = axis_of(value, value.ndim, axis, name)
            indexable = value.format in ("csr", "csc")
            self.array = value if indexable else value.asformat("csc" if self.axis else "csr")
            self.rows = value.shape[self.axis]
            return
        cdef ndarray array = lossless_array(value, name)
        if array.ndim == 0:
            raise TypeError(f"{name} must be an array with rows, not {type(value).__name__}")
        self.array, self.axis = array, axis_of(array, array.ndim, axis, name)
        self.rows = array.shape[self.axis]
        self.is_plain_bytes = not cnp.PyDataType_FLAGS(array.descr) & ITEM_REFCOUNT
        memory_order(array, self.axes)

    cdef ndarray new_target(self, Py_ssize_t count):
        cdef ndarray array = <ndarray>self.array
        cdef cnp.npy_intp shape[MAX_DIMS]
        cdef int k
        for k in range(array.ndim):
            shape[k] = count if k == self.axis else array.shape[k]
        return new_output(array.ndim, shape, self.axes, array.descr)

    cdef bint fits(self, ndarray target, Py_ssize_t count) noexcept:
        """Whether `target` can take that many rows."""
        cdef ndarray array = <ndarray>self.array
        cdef int k
        if target.ndim != array.ndim or not cnp.PyArray_ISWRITEABLE(target):
            return False
        for k in range(array.ndim):
            if target.shape[k] != (count if k == self.axis else array.shape[k]):
                return False
        return cnp.PyArray_EquivArrTypes(target, array)

    cdef object gather(self, ndarray indices, size_t first, size_t count, ndarray target):
        """Takes the rows indices[first:first + count], into `target` if that fits.

        The indices are packed int64, and in range.
        """
        if not self.is_plain_bytes:  # NumPy counts references, and SciPy knows its formats.
            return self.array[(slice(None),) * self.axis + (indices[first : first + count],)]
        if target is None or not self.fits(target, count):
            target = self.new_target(count)
        if cnp.PyArray_NBYTES(target):
            self.copy(target, <const int64_t*>indices.data + first, indices.shape[0] - first)
        return target

    cdef void copy(self, ndarray target, const int64_t* indices, size_t readable) noexcept:
        cdef ndarray source = <ndarray>self.array
        cdef GatherJob job
        cdef size_t row_bytes, cell_step
        cdef PyThreadState* state
        cdef int k
        job.loops = fdl_gather_loops_of(isa())
        job.target, job.source = target.data, source.data
        job.indices = indices
        job.count = target.shape[self.axis]
        job.readable = readable
        plan_axes(&job, target, source, self.axis, self.axes)
        job.rows.prefetching = cnp.PyArray_NBYTES(source) > PREFETCH_FROM_BYTES
        job.rows.streaming = should_stream(2 * cnp.PyArray_NBYTES(target))
        job.total = job.count
        for k in range(job.ndim):
            job.total *= job.axes[k].length
        if job.ndim:  # The next rows to copy are in another plane, not further down the list.
            job.readable = job.count
        # Memory is read in whole cache lines, however little of a line a cell uses.
        cell_step = min(<size_t>abs(job.rows.source_cell_stride), <size_t>CACHE_LINE)
        row_bytes = max(job.rows.cells * max(job.rows.cell_bytes, cell_step), <size_t>CACHE_LINE)
        if job.ndim == 0 and job.total * row_bytes <= CHUNK_BYTES:
            job.loops.gather(&job.rows, job.target, job.source, indices, job.count, job.readable)
            return
        job.pieces = ceil_div(job.rows.cell_bytes, PIECE_BYTES)
        job.piece_bytes = round_up(ceil_div(job.rows.cell_bytes, job.pieces), CACHE_LINE)
        job.chunk_size = ceil_div(CHUNK_BYTES, row_bytes)
        state = release_gil(2 * job.total * row_bytes)
        parallel(
            run_chunk,
            &job,
            ceil_div(job.total, job.chunk_size) * job.pieces,
            2 * job.total * row_bytes,
            False,
        )
        restore_gil(state)


cdef ndarray checked_indices(ndarray indices, Py_ssize_t rows):
    """The indices as packed int64 of one dimension."""
    cdef ndarray packed = indices
    cdef bint wrapped = False
    if not cnp.PyArray_ISINTEGER(indices) and cnp.PyArray_SIZE(indices):
        hint = "; np.flatnonzero turns a mask into indices" if cnp.PyArray_ISBOOL(indices) else ""
        raise TypeError(f"indices must be integers, not {indices.dtype}{hint}")
    if not (
        indices.ndim == 1
        and cnp.PyArray_TYPE(indices) == cnp.NPY_INT64
        and cnp.PyArray_ISCARRAY_RO(indices)
    ):
        packed = indices.astype(np.int64, order="C").reshape(-1)
        wrapped = cnp.PyArray_ISUNSIGNED(indices) and packed.min(initial=0) < 0
    cdef const fdl_gather_loops* loops = fdl_gather_loops_of(isa())
    if wrapped or not loops.in_range(<const int64_t*>packed.data, packed.shape[0], rows):
        worst = int(indices.max()) if int(indices.max()) >= rows else int(indices.min())
        raise IndexError(f"index {worst} is out of range for {rows} rows")
    return packed


@cython.annotation_typing(False)
def take(X: Any, indices: ArrayLike, *, axis: int = 0, out: Array | None = None) -> Any:
    """The rows of X at `indices`, as `np.take` gives them, in X's memory order.

    Args:
        X: An array of any dtype and strides, a SciPy sparse matrix, a table or a list. A table or
            list gives an array of objects if no other dtype holds all of its values exactly.
        indices: Integers of any shape. Negative ones count from the end.
        axis: The axis of the rows.
        out: An array with X's dtype and the result's shape, to write the rows into.

    Raises:
        IndexError: An index is out of range. Nothing has been written to `out`.

    Examples:
        >>> fastdl.take([[1, 2, 3], [4, 5, 6]], [-1, 0], axis=1)
        array([[3, 1],
               [6, 4]])
    """
    cdef ndarray given = any_array(indices, "indices")
    cdef ndarray target = None
    cdef Source source = Source(X, axis, "X")
    cdef ndarray packed = checked_indices(given, source.rows)
    cdef Py_ssize_t count = packed.shape[0]
    if not cnp.PyArray_Check(source.array) and (out is not None or given.ndim != 1):
        raise TypeError("a sparse X needs indices of one dimension, and takes no out")
    if out is not None:
        target = writable_array(out, "out")
        if not (given.ndim == 1 and source.fits(target, count)):
            check_out(source, given, target)
        check_apart(target, "out", source.array, "X")
        check_apart(target, "out", given, "indices")
    rows = source.gather(packed, 0, count, target if given.ndim == 1 else None)
    if given.ndim != 1:
        rows = rows.reshape(result_shape(source, given))
    if out is None or rows is out:
        return rows
    out[...] = rows
    return out


cdef tuple result_shape(Source source, object indices):
    shape = source.array.shape
    return shape[: source.axis] + indices.shape + shape[source.axis + 1 :]


cdef int check_out(Source source, object indices, object out) except -1:
    if out.dtype != source.array.dtype:
        raise TypeError(f"out is {out.dtype}, but X is {source.array.dtype}; they must be the same")
    if out.shape != result_shape(source, indices):
        raise ValueError(
            f"out has shape {out.shape}, but the result has shape {result_shape(source, indices)}"
        )
    return 0
