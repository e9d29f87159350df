from cpython.pystate cimport PyThreadState

from fastdl._core.loops cimport fdl_isa


cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread() nogil
    void PyEval_RestoreThread(PyThreadState*) nogil

cdef extern from "platform/os.h":
    ctypedef struct fdl_signal_action:
        pass


ctypedef void (*Task)(void* context, size_t chunk) noexcept nogil

# The instruction set in use, which holds the tables of loops.
cdef const fdl_isa* isa() noexcept nogil

# Whether that instruction set has bfloat16 products, and this CPU runs them faster than float32.
cdef bint has_fast_bfloat16() noexcept nogil

# The most threads that `parallel` would use if this thread called it.
cdef int threads() noexcept nogil

# Calls task(context, chunk) for each chunk, on any threads, and returns when all are done.
# `fdl_job` in src_c/threads/pool.h describes the arguments.
cdef void parallel(
    Task task, void* context, size_t chunks, size_t traffic, bint backwards
) noexcept nogil

# These save and restore what the process does on a signal, whoever installed it.
cdef void get_signal_action(int number, fdl_signal_action* action) noexcept nogil
cdef void set_signal_action(int number, const fdl_signal_action* action) noexcept nogil


cdef inline PyThreadState* release_gil(size_t traffic) noexcept:
    # A tiny job keeps the GIL, because getting it back can take far longer than the job.
    return PyEval_SaveThread() if traffic > 65536 else NULL


cdef inline void restore_gil(PyThreadState* state) noexcept:
    if state:
        PyEval_RestoreThread(state)
