# What all topics share: the declarations of src_c/core/, whose headers document them, and
# arithmetic on sizes.

cdef extern from "platform/cpu.h":
    enum:
        CACHE_LINE

cdef extern from "core/loops.h" nogil:
    enum:
        FDL_FLOAT32, FDL_FLOAT64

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

    ctypedef struct fdl_isa:
        const char* name
        unsigned required_features
        const int* vector_bytes

    const fdl_tile_loops* fdl_tile_loops_of(const fdl_isa* isa, int precision)


cdef inline size_t ceil_div(size_t count, size_t size) noexcept nogil:
    return (count + size - 1) // size


cdef inline size_t round_up(size_t count, size_t multiple) noexcept nogil:
    return ceil_div(count, multiple) * multiple


cdef inline size_t share_of(size_t total, size_t pieces, size_t multiple) noexcept nogil:
    """The size of a piece when `total` is cut into `pieces`, rounded up to a multiple."""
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
