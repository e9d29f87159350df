"""Owns the process's one thread pool and its choice of instruction set."""

from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym


cdef extern from "core/loops.h" nogil:
    const fdl_isa* fdl_supported_isa(int index)

cdef extern from "threads/pool.h" nogil:
    enum:
        FDL_MAX_THREADS
    void fdl_set_threads(int count)
    int fdl_get_threads()
    size_t fdl_helped_chunks()

cdef extern from "threads/team.h" nogil:
    ctypedef struct fdl_team:
        void* parallel
        void* thread_number
        void* team_size
        int threads
    void fdl_borrow_team(fdl_team team)
    void fdl_run(Task task, void* context, size_t chunks, size_t traffic, bint backwards)
    int fdl_run_width()

cdef extern from *:
    const char* COMPILER_VERSION "__VERSION__"


MAX_THREADS = FDL_MAX_THREADS
COMPILER = COMPILER_VERSION.decode()

cdef const fdl_isa* chosen = fdl_supported_isa(0)


cdef const fdl_isa* isa() noexcept nogil:
    return chosen


cdef int threads() noexcept nogil:
    return fdl_run_width()


cdef void parallel(
    Task task, void* context, size_t chunks, size_t traffic, bint backwards
) noexcept nogil:
    fdl_run(task, context, chunks, traffic, backwards)


cdef class Team:
    """Within `with`, this thread's kernels run on the OpenMP threads of a loaded library.

    `count` tells how many threads that library uses now. With no OpenMP, the pool serves.
    """

    cdef fdl_team team
    cdef object count

    def __cinit__(self, bytes library not None, count):
        cdef void* handle = dlopen(library, RTLD_LAZY)
        self.count = count
        if handle:
            self.team.parallel = dlsym(handle, "GOMP_parallel")
            self.team.thread_number = dlsym(handle, "omp_get_thread_num")
            self.team.team_size = dlsym(handle, "omp_get_num_threads")

    def __enter__(self):
        cdef fdl_team team = self.team
        if team.parallel and team.thread_number and team.team_size:
            team.threads = self.count()
            fdl_borrow_team(team)

    def __exit__(self, kind, error, traceback):
        fdl_borrow_team(self.team)  # Its own count stays 0.


def supported_isas():
    """The instruction sets that this CPU runs, narrowest first."""
    names = []
    while fdl_supported_isa(len(names)):
        names.append(fdl_supported_isa(len(names)).name.decode())
    return names


def get_isa():
    return chosen.name.decode()


def vector_bytes():
    return chosen.vector_bytes[0]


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
