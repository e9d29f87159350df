"""Cuts arrays of one shape and any strides into matching two-dimensional tiles."""

from cpython.mem cimport PyMem_Malloc
from libc.string cimport memcpy

from fastdl._core.loops cimport FDL_TILE_BYTES, advance, ceil_div
from fastdl._core.views cimport MAX_DIMS, byte_stride, sort_axes_by_stride
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM

cdef enum:
    # With this many rows, a tile reads a transposed operand two whole cache lines at a time.
    TRANSPOSED_ROWS = 32


cdef inline bint continues(const Axis* outer, const Axis* inner) noexcept:
    """Whether, in every operand, a step along `outer` leads to where `inner` ends."""
    cdef int operand
    for operand in range(FDL_OPERANDS):
        if outer.strides[operand] != inner.strides[operand] * <Py_ssize_t>inner.length:
            return False
    return True


cdef void merge_axes(Tiling* tiling, const View* operands) noexcept:
    """Lists the parameter's axes, shortest stride first, and merges neighbours where possible."""
    cdef const View* param = &operands[<int>FDL_PARAM]
    cdef int axes[MAX_DIMS]
    cdef int ndim = 0, k, axis, operand
    cdef Axis current
    cdef const View* view
    sort_axes_by_stride(param, axes)
    for k in reversed(range(param.ndim)):
        axis = axes[k]
        if param.shape[axis] == 1:
            continue
        current.length = param.shape[axis]
        for operand in range(FDL_OPERANDS):
            view = &operands[operand]
            current.strides[operand] = byte_stride(view, axis) if view.data else 0
        if ndim and continues(&current, &tiling.axes[ndim - 1]):
            tiling.axes[ndim - 1].length *= current.length
        else:
            tiling.axes[ndim] = current
            ndim += 1
    for k in range(ndim, 2):  # A tile always has two axes.
        tiling.axes[k].length = 1
        for operand in range(FDL_OPERANDS):
            tiling.axes[k].strides[operand] = 0
    tiling.ndim = max(ndim, 2)


cdef bint put_transposed_axis_second(Tiling* tiling) noexcept:
    """Makes the gradient's shortest stride one of a tile's two axes.

    Returns whether the gradient is transposed, which means that this axis is not axis 0.
    """
    cdef Axis* axes = tiling.axes
    cdef int shortest = 0, axis
    for axis in range(1, tiling.ndim):
        if 0 < abs(axes[axis].strides[FDL_GRAD]) < abs(axes[shortest].strides[FDL_GRAD]):
            shortest = axis
    if shortest > 1:
        axes[1], axes[shortest] = axes[shortest], axes[1]
    return shortest != 0


cdef int plan_tiles(const View* operands, Tiling** result) except -1:
    """Plans the tiles of operands that are not empty. The caller frees the result.

    The result is NULL if all operands are contiguous, in the same order and precision.
    """
    cdef Axis axes[MAX_DIMS]
    cdef Tiling tiling
    cdef size_t tile_values = FDL_TILE_BYTES // operands[<int>FDL_PARAM].itemsize, min_rows = 1
    cdef int axis
    result[0] = NULL
    tiling.axes = axes
    merge_axes(&tiling, operands)
    if is_one_run(&tiling, operands):
        return 0
    if put_transposed_axis_second(&tiling):
        min_rows = min(axes[1].length, <size_t>TRANSPOSED_ROWS)
    tiling.columns = min(axes[0].length, tile_values // min_rows)
    tiling.rows = min(axes[1].length, tile_values // tiling.columns)
    tiling.count = ceil_div(axes[0].length, tiling.columns) * ceil_div(axes[1].length, tiling.rows)
    for axis in range(2, tiling.ndim):
        tiling.count *= axes[axis].length

    # One block holds the tiling, followed by its axes.
    result[0] = <Tiling*>PyMem_Malloc(sizeof(Tiling) + tiling.ndim * sizeof(Axis))
    if not result[0]:
        raise MemoryError
    tiling.axes = <Axis*>(result[0] + 1)
    memcpy(tiling.axes, axes, tiling.ndim * sizeof(Axis))
    result[0][0] = tiling
    return 0


cdef bint is_one_run(const Tiling* tiling, const View* operands) noexcept:
    cdef const View* param = &operands[<int>FDL_PARAM]
    cdef int operand
    for operand in range(FDL_OPERANDS):
        if not operands[operand].data:
            continue
        if operands[operand].precision != param.precision:
            return False
        if tiling.axes[0].strides[operand] != param.itemsize:
            return False
    return tiling.axes[1].length == 1


cdef void locate_tiles(
    const Tiling* tiling, size_t index, const View* operands, fdl_tile* tiles
) noexcept nogil:
    """Finds tile `index` in each operand. The tile of an absent operand has NULL data."""
    cdef size_t across = ceil_div(tiling.axes[0].length, tiling.columns)
    cdef size_t down = ceil_div(tiling.axes[1].length, tiling.rows)
    cdef size_t first_column = index % across * tiling.columns
    cdef size_t first_row = index // across % down * tiling.rows
    cdef Py_ssize_t row_stride, column_stride, offset, position
    cdef int axis, operand
    for operand in range(FDL_OPERANDS):
        column_stride = tiling.axes[0].strides[operand]
        row_stride = tiling.axes[1].strides[operand]
        offset = <Py_ssize_t>first_column * column_stride + <Py_ssize_t>first_row * row_stride
        tiles[operand] = fdl_tile(
            data=advance(operands[operand].data, offset),
            row_stride=row_stride,
            column_stride=column_stride,
            rows=min(tiling.rows, tiling.axes[1].length - first_row),
            columns=min(tiling.columns, tiling.axes[0].length - first_column),
        )
    index //= across * down
    for axis in range(2, tiling.ndim):
        position = index % tiling.axes[axis].length
        index //= tiling.axes[axis].length
        for operand in range(FDL_OPERANDS):
            offset = position * tiling.axes[axis].strides[operand]
            tiles[operand].data = advance(tiles[operand].data, offset)
