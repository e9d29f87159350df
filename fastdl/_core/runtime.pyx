"""Owns the process's one thread pool and its choice of instruction set."""

from libc.stdint cimport uint32_t


cdef extern from "core/loops.h" nogil:
    const fdl_isa* fdl_supported_isa(unsigned cpu_features, int index)

cdef extern from "platform/cpu_features.h" nogil:
    enum:
        FDL_CPU_AVX512, FDL_CPU_FAST_BFLOAT16
    unsigned fdl_cpu_features()
    unsigned fdl_x86_features(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t xcr0)

cdef extern from "platform/os.h" nogil:
    void fdl_os_get_signal_action(int number, fdl_signal_action* action)
    void fdl_os_set_signal_action(int number, const fdl_signal_action* action)

cdef extern from "threads/affinity.h" nogil:
    int fdl_usable_cpu_count()

cdef extern from "threads/pool.h" nogil:
    enum:
        FDL_MAX_THREADS
    ctypedef struct fdl_job:
        Task task
        void* context
        size_t chunks
        size_t traffic
        bint backwards
    void fdl_set_threads(int count)
    int fdl_get_threads()
    size_t fdl_helped_chunks()

cdef extern from "threads/team.h" nogil:
    ctypedef struct fdl_openmp:
        pass
    bint fdl_find_team(const char* path, fdl_openmp* openmp)
    void fdl_borrow_team(const fdl_openmp* openmp, int threads)
    void fdl_return_team()
    void fdl_run(const fdl_job* job)
    int fdl_available_threads()

cdef extern from *:
    const char* COMPILER_VERSION "__VERSION__"


MAX_THREADS = FDL_MAX_THREADS
COMPILER = COMPILER_VERSION.decode()

cdef unsigned cpu_features = fdl_cpu_features()
cdef const fdl_isa* chosen_isa = fdl_supported_isa(cpu_features, 0)


cdef const fdl_isa* isa() noexcept nogil:
    return chosen_isa


cdef bint has_fast_bfloat16() noexcept nogil:
    return cpu_features & FDL_CPU_FAST_BFLOAT16 and chosen_isa.required_features & FDL_CPU_AVX512


cdef int threads() noexcept nogil:
    return fdl_available_threads()


cdef void parallel(
    Task task, void* context, size_t chunks, size_t traffic, bint backwards
) noexcept nogil:
    cdef fdl_job job = fdl_job(task, context, chunks, traffic, backwards)
    fdl_run(&job)


cdef void get_signal_action(int number, fdl_signal_action* action) noexcept nogil:
    fdl_os_get_signal_action(number, action)


cdef void set_signal_action(int number, const fdl_signal_action* action) noexcept nogil:
    fdl_os_set_signal_action(number, action)


cdef class Team:
    """Inside a `with` block, this thread's kernels run on another library's OpenMP threads.

    If that library does not use OpenMP, the kernels run on the pool as usual.

    Args:
        library: The path of a shared library that is already loaded.
        count_threads: Returns how many threads that library uses at the moment.
    """

    cdef fdl_openmp openmp
    cdef bint has_openmp
    cdef object count_threads

    def __cinit__(self, bytes library not None, count_threads):
        self.has_openmp = fdl_find_team(library, &self.openmp)
        self.count_threads = count_threads

    def __enter__(self):
        if self.has_openmp:
            fdl_borrow_team(&self.openmp, self.count_threads())

    def __exit__(self, kind, error, traceback):
        fdl_return_team()


cdef list isa_names(unsigned features):
    names = []
    while fdl_supported_isa(features, len(names)):
        names.append(fdl_supported_isa(features, len(names)).name.decode())
    return names


def supported_isas():
    """The instruction sets that this CPU runs, narrowest first."""
    return isa_names(cpu_features)


def isas_of_x86_cpu(uint32_t leaf1_ecx, uint32_t leaf7_ebx, uint32_t xcr0):
    """What `supported_isas` returns on a CPU that gives these answers to `cpuid` and `xgetbv`."""
    return isa_names(fdl_x86_features(leaf1_ecx, leaf7_ebx, xcr0))


def get_isa():
    return chosen_isa.name.decode()


def set_isa(name):
    global chosen_isa
    chosen_isa = fdl_supported_isa(cpu_features, supported_isas().index(name))


def vector_bytes():
    """The vector width that the loops in use were compiled for."""
    return chosen_isa.vector_bytes[0]


def count_allowed_cpus():
    """How many CPUs this thread's affinity allows, not counting OpenMP's pinning as a limit."""
    cdef int count
    with nogil:  # It takes the dynamic linker's lock, whose holder may be waiting for the GIL.
        count = fdl_usable_cpu_count()
    return count


def get_threads():
    return fdl_get_threads()


def set_threads(count):
    fdl_set_threads(min(count, MAX_THREADS))


def helped_chunks():
    """How many chunks have run on the pool's workers, rather than on their callers."""
    return fdl_helped_chunks()
