from fastdl._core.dlpack cimport Exchange
from fastdl._core.overlap cimport OverlapCheck
from fastdl._core.views cimport View
from fastdl.optim._elementwise cimport Tensor
from fastdl.optim._loops cimport FDL_OPERANDS
from fastdl.optim._rules cimport Rule


# A row is a list of a parameter's tensors: the loops' operands, and then the step counter.
cdef enum:
    COUNTER = <int>FDL_OPERANDS
    ROW_LENGTH = COUNTER + 1


cdef tuple ROW_SUBJECTS


cdef class TensorStep:
    cdef Exchange exchange
    cdef Tensor* tensors
    cdef View* counters
    cdef OverlapCheck overlap_check
    cdef Py_ssize_t count

    cdef str describe(self, Py_ssize_t k, list row, Py_ssize_t step)
    cdef str describe_counter(self, Py_ssize_t k, object counter)
    cdef int precision(self, Py_ssize_t k) noexcept
    cdef bint is_contiguous_alike(self, Py_ssize_t k) noexcept
    cdef bint operands_overlap(self, Py_ssize_t k) except -1
    cdef set find_overlapping(self)
    cdef void leave_out(self, Py_ssize_t k) noexcept
    cdef void advance_counter(self, Py_ssize_t k) noexcept
    cdef int run(self, Rule rule, double lr, double weight_decay) except -1
