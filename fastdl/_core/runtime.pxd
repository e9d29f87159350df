from cpython.pystate cimport PyThreadState

from fastdl._core.loops cimport fdl_isa


cdef extern from "Python.h":
    PyThreadState* PyEval_SaveThread() nogil
    void PyEval_RestoreThread(PyThreadState*) nogil


ctypedef void (*Task)(void* context, size_t chunk) noexcept nogil

cdef const fdl_isa* isa() noexcept nogil
cdef int threads() noexcept nogil
cdef void parallel(
    Task task, void* context, size_t chunks, size_t traffic, bint backwards
) noexcept nogil


cdef inline PyThreadState* release_gil(size_t traffic) noexcept:
    # A job of a microsecond would wait far longer than that to get the GIL back.
    return PyEval_SaveThread() if traffic > 65536 else NULL


cdef inline void restore_gil(PyThreadState* state) noexcept:
    if state:
        PyEval_RestoreThread(state)
