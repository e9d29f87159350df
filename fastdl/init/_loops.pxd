# The declarations of src_c/init/, whose headers document them.
from libc.stdint cimport uint64_t

from fastdl._core.loops cimport fdl_isa


cdef extern from "core/loops.h" nogil:
    ctypedef struct fdl_draw:
        char* values
        uint64_t state
        double deviation
        bint normal

    ctypedef struct fdl_draw_loops:
        void (*fill)(const fdl_draw*, size_t, size_t) noexcept nogil

    const fdl_draw_loops* fdl_draw_loops_of(const fdl_isa* isa, int precision)
