from fastdl.optim._loops cimport fdl_scalars


cdef class Rule:
    cdef int formula
    cdef readonly tuple state_names
    cdef double eps
    cdef bint decoupled_decay, maximize, check_finite

    cdef int set_shared_options(
        self, object decoupled_decay, object maximize, object check_finite
    ) except -1
    cdef bint eps_vanishes(self, int precision) noexcept
    cdef int check_eps(self, int precision, str name) except -1
    cdef fdl_scalars scalars(self, double lr, double weight_decay, Py_ssize_t step) noexcept nogil
    cdef void adjust(self, fdl_scalars* scalars, double lr, Py_ssize_t step) noexcept nogil
