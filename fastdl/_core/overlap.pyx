"""Refuses a written array that shares memory with another argument."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdlib cimport qsort

import numpy as np

cnp.import_array()

# NumPy's exact test is exponential in the worst case; slices of real arrays need far fewer tries.
MAX_WORK = 100_000


cdef Span span_of(ndarray array) noexcept:
    cdef Span span = Span(<size_t>array.data, <size_t>array.data, 0, 0)
    cdef Py_ssize_t extent
    cdef int axis
    span.high += cnp.PyArray_ITEMSIZE(array)
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            return Span(0, 0, 0, 0)
        extent = (array.shape[axis] - 1) * array.strides[axis]
        if extent < 0:
            span.low += extent
        else:
            span.high += extent
    return span


cdef bint same_view(ndarray a, ndarray b) noexcept:
    cdef int axis
    if a.data != b.data or not cnp.PyArray_SAMESHAPE(a, b):
        return False
    for axis in range(a.ndim):
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return cnp.PyArray_EquivArrTypes(a, b)


cdef int check_apart(ndarray written, str name, ndarray other, str other_name) except -1:
    cdef Span a = span_of(written), b = span_of(other)
    if a.low >= b.high or b.low >= a.high:
        return 0
    try:
        if not np.shares_memory(written, other, max_work=MAX_WORK):
            return 0
    except RuntimeError:  # Too hard to tell.
        pass
    raise ValueError(
        f"{name} is written in place, but shares memory with {other_name}; "
        "give each its own memory, and list a shared array only once"
    )


cdef int by_address(const void* a, const void* b) noexcept nogil:
    cdef size_t first = (<const Span*>a).low, second = (<const Span*>b).low
    return (first > second) - (first < second)


cdef bint any_overlap(Span* spans, size_t count) noexcept:
    """Whether a written span, which has an index of 1, meets another. It sorts them."""
    cdef size_t reach = 0, written_reach = 0, k
    qsort(spans, count, sizeof(Span), by_address)
    for k in range(count):
        if spans[k].low < (reach if spans[k].index else written_reach):
            return True
        reach = max(reach, spans[k].high)
        if spans[k].index:
            written_reach = max(written_reach, spans[k].high)
    return False


cdef class WrittenSet:
    """The same check for a whole model, in O(n log n). It looks at what `arrays` holds now."""

    def __cinit__(self, list arrays not None, tuple names not None):
        self.arrays, self.names, self.count = arrays, names, len(arrays)
        self.spans = <Span*>PyMem_Malloc(self.count * sizeof(Span))
        if not self.spans:
            raise MemoryError
        for k in range(self.count):
            self.spans[k].index = k

    def __dealloc__(self):
        PyMem_Free(self.spans)

    cdef int check_own(self) except -1:
        """Checks the arrays against each other. Call it before `check_read`."""
        cdef Span* spans = self.spans
        cdef Py_ssize_t k, index
        cdef bint in_order = True  # From the last call, unless an array was replaced.
        for k in range(self.count):
            index = spans[k].index
            spans[k] = span_of(<ndarray>self.arrays[index])
            spans[k].index = index
            in_order &= k == 0 or spans[k - 1].low <= spans[k].low
        if not in_order:
            qsort(spans, self.count, sizeof(Span), by_address)
        for k in range(self.count):
            index = spans[k].index
            spans[k].reach = max(spans[k].high, spans[k - 1].reach if k else 0)
            self.check_before(k, spans[k], <ndarray>self.arrays[index], self.names[index], -1)
        return 0

    cdef int check_read(self, ndarray array, str name, Py_ssize_t partner) except -1:
        """Checks an array that is read, elementwise with the written one at index `partner`."""
        cdef Span span = span_of(array)
        cdef Py_ssize_t low = 0, high = self.count, middle
        while low < high:
            middle = (low + high) // 2
            if self.spans[middle].low < span.high:
                low = middle + 1
            else:
                high = middle
        return self.check_before(low, span, array, name, partner)

    cdef int check_before(
        self, Py_ssize_t end, Span span, ndarray array, str name, Py_ssize_t partner
    ) except -1:
        cdef Py_ssize_t index
        while end and self.spans[end - 1].reach > span.low:
            end -= 1
            index = self.spans[end].index
            if index != partner or not same_view(<ndarray>self.arrays[index], array):
                check_apart(<ndarray>self.arrays[index], self.names[index], array, name)
        return 0
