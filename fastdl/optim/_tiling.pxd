from cpython.object cimport PyObject

from fastdl._core.arrays cimport MAX_DIMS
from fastdl._core.loops cimport fdl_tile
from fastdl.optim._loops cimport FDL_OPERANDS


# Axis 0 runs along a tile's rows, axis 1 across them, and the rest count tiles.
cdef struct Tiling:
    int ndim
    size_t shape[MAX_DIMS]
    Py_ssize_t strides[<int>FDL_OPERANDS][MAX_DIMS]
    size_t rows, columns, count


cdef bint plan_tiles(Tiling* tiling, PyObject** arrays) noexcept
cdef void locate_tiles(
    const Tiling* tiling, size_t index, const char** data, fdl_tile* tiles
) noexcept nogil
