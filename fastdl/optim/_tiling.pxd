from fastdl._core.loops cimport fdl_tile
from fastdl._core.views cimport View
from fastdl.optim._loops cimport FDL_OPERANDS


cdef struct Axis:
    size_t length
    Py_ssize_t strides[<int>FDL_OPERANDS]  # In bytes.


cdef struct Tiling:
    Axis* axes  # Axis 0 runs along a tile's rows, axis 1 across them, and the others count tiles.
    int ndim
    size_t rows, columns  # The size of a full tile.
    size_t count  # The number of tiles.


cdef int plan_tiles(const View* operands, Tiling** result) except -1
cdef void locate_tiles(
    const Tiling* tiling, size_t index, const View* operands, fdl_tile* tiles
) noexcept nogil
