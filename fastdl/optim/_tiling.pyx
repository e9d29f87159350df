"""Cuts arrays of one shape and any strides into matching two-dimensional tiles."""

cimport numpy as cnp
from numpy cimport ndarray

from fastdl._core.arrays cimport memory_order
from fastdl._core.loops cimport FDL_TILE_BYTES, advance, ceil_div
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM

cnp.import_array()

cdef enum:
    # A transposed operand gives each tile this many neighbouring values: two cache lines or more.
    TRANSPOSED_ROWS = 32


cdef inline Py_ssize_t stride_of(PyObject* array, int axis) noexcept:
    return (<ndarray>array).strides[axis] if array else 0


cdef void merge_axes(Tiling* tiling, PyObject** arrays) noexcept:
    """Lists the parameter's axes, fastest first, joining those that every array walks as one."""
    cdef ndarray param = <ndarray>arrays[FDL_PARAM]
    cdef int axes[MAX_DIMS]
    cdef int ndim = 0, k, axis, operand
    cdef bint joins
    memory_order(param, axes)
    for k in reversed(range(param.ndim)):
        axis = axes[k]
        if param.shape[axis] == 1:
            continue
        joins = ndim > 0
        for operand in range(FDL_OPERANDS):
            tiling.strides[operand][ndim] = stride_of(arrays[operand], axis)
            joins = joins and tiling.strides[operand][ndim] == (
                tiling.strides[operand][ndim - 1] * <Py_ssize_t>tiling.shape[ndim - 1]
            )
        if joins:
            tiling.shape[ndim - 1] *= param.shape[axis]
        else:
            tiling.shape[ndim] = param.shape[axis]
            ndim += 1
    for k in range(ndim, 2):
        tiling.shape[k] = 1
        for operand in range(FDL_OPERANDS):
            tiling.strides[operand][k] = 0
    tiling.ndim = max(ndim, 2)


cdef bint put_transposed_axis_second(Tiling* tiling) noexcept:
    """Makes tiles span the gradient's fastest axis too. Tells whether that is another axis."""
    cdef Py_ssize_t* strides = tiling.strides[<int>FDL_GRAD]
    cdef int fastest = 0, axis, operand
    for axis in range(1, tiling.ndim):
        if 0 < abs(strides[axis]) < abs(strides[fastest]):
            fastest = axis
    if fastest > 1:
        tiling.shape[1], tiling.shape[fastest] = tiling.shape[fastest], tiling.shape[1]
        for operand in range(FDL_OPERANDS):
            strides = tiling.strides[operand]
            strides[1], strides[fastest] = strides[fastest], strides[1]
    return fastest != 0


cdef bint plan_tiles(Tiling* tiling, PyObject** arrays) noexcept:
    """Plans for arrays that are not empty. False means one packed run of one dtype."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(<ndarray>arrays[FDL_PARAM])
    cdef size_t values = FDL_TILE_BYTES // itemsize, least_rows = 1
    cdef int axis, operand
    merge_axes(tiling, arrays)
    if put_transposed_axis_second(tiling):
        least_rows = min(tiling.shape[1], <size_t>TRANSPOSED_ROWS)
    tiling.columns = min(tiling.shape[0], values // least_rows)
    tiling.rows = min(tiling.shape[1], values // tiling.columns)
    tiling.count = ceil_div(tiling.shape[0], tiling.columns)
    tiling.count *= ceil_div(tiling.shape[1], tiling.rows)
    for axis in range(2, tiling.ndim):
        tiling.count *= tiling.shape[axis]
    for operand in range(FDL_OPERANDS):
        if arrays[operand] and not (
            tiling.strides[operand][0] == itemsize == cnp.PyArray_ITEMSIZE(<ndarray>arrays[operand])
        ):
            return True
    return tiling.shape[1] > 1


cdef void locate_tiles(
    const Tiling* tiling, size_t index, const char** data, fdl_tile* tiles
) noexcept nogil:
    """Finds tile `index` in each operand. An absent one stays NULL."""
    cdef size_t across = ceil_div(tiling.shape[0], tiling.columns)
    cdef size_t down = ceil_div(tiling.shape[1], tiling.rows)
    cdef size_t column = index % across * tiling.columns, row = index // across % down * tiling.rows
    cdef const Py_ssize_t* strides
    cdef Py_ssize_t position
    cdef int axis, operand
    for operand in range(FDL_OPERANDS):
        strides = tiling.strides[operand]
        tiles[operand] = fdl_tile(
            advance(data[operand], <Py_ssize_t>column * strides[0] + <Py_ssize_t>row * strides[1]),
            strides[1],
            strides[0],
            min(tiling.rows, tiling.shape[1] - row),
            min(tiling.columns, tiling.shape[0] - column),
        )
    index //= across * down
    for axis in range(2, tiling.ndim):
        position, index = index % tiling.shape[axis], index // tiling.shape[axis]
        for operand in range(FDL_OPERANDS):
            tiles[operand].data = advance(
                tiles[operand].data, position * tiling.strides[operand][axis]
            )
