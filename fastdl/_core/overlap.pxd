from numpy cimport ndarray


cdef struct Span:
    size_t low, high
    size_t reach  # The highest end among this span and those that start before it.
    Py_ssize_t index


cdef Span span_of(ndarray array) noexcept
cdef bint any_overlap(Span* spans, size_t count) noexcept
cdef bint same_view(ndarray a, ndarray b) noexcept
cdef int check_apart(ndarray written, str name, ndarray other, str other_name) except -1


cdef class WrittenSet:
    cdef Span* spans
    cdef Py_ssize_t count
    cdef list arrays
    cdef tuple names

    cdef int check_own(self) except -1
    cdef int check_read(self, ndarray array, str name, Py_ssize_t partner) except -1
    cdef int check_before(
        self, Py_ssize_t end, Span span, ndarray array, str name, Py_ssize_t partner
    ) except -1
