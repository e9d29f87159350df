# The declarations of src_c/data/, whose headers document them.
from libc.stdint cimport int64_t

from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    ctypedef struct fdl_rows:
        size_t source_rows
        Py_ssize_t source_stride, target_stride
        size_t cells, cell_bytes
        Py_ssize_t source_cell_stride, target_cell_stride
        bint prefetching, streaming

    ctypedef struct fdl_gather_loops:
        void (*gather)(
            const fdl_rows*, char*, const char*, const int64_t*, size_t, size_t
        ) noexcept nogil
        bint (*in_range)(const int64_t*, size_t, size_t) noexcept nogil

    const fdl_gather_loops* fdl_gather_loops_of(const fdl_isa* isa)
