"""Owns the process's one thread pool and its choice of instruction set."""


cdef extern from "loops.h" nogil:
    const fdl_isa* fdl_supported_isa(int index)

cdef extern from "pool.h" nogil:
    enum:
        FDL_MAX_THREADS
    void fdl_parallel(Task task, void* context, size_t chunks, size_t traffic, bint backwards)
    void fdl_set_threads(int count)
    int fdl_get_threads()
    size_t fdl_helped_chunks()

cdef extern from *:
    const char* COMPILER_VERSION "__VERSION__"


MAX_THREADS = FDL_MAX_THREADS
COMPILER = COMPILER_VERSION.decode()

cdef const fdl_isa* chosen = fdl_supported_isa(0)


cdef const fdl_isa* isa() noexcept nogil:
    return chosen


cdef int threads() noexcept nogil:
    return fdl_get_threads()


cdef void parallel(
    Task task, void* context, size_t chunks, size_t traffic, bint backwards
) noexcept nogil:
    fdl_parallel(task, context, chunks, traffic, backwards)


def supported_isas():
    """The instruction sets that this CPU runs, narrowest first."""
    names = []
    while fdl_supported_isa(len(names)):
        names.append(fdl_supported_isa(len(names)).name.decode())
    return names


def get_isa():
    return chosen.name.decode()


def set_isa(name):
    global chosen
    chosen = fdl_supported_isa(supported_isas().index(name))


def get_threads():
    return fdl_get_threads()


def set_threads(count):
    fdl_set_threads(min(count, MAX_THREADS))


def helped_chunks():
    """How many chunks have run on the pool's workers, rather than on their callers."""
    return fdl_helped_chunks()
