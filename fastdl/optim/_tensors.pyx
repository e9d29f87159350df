# cython: boundscheck=False, wraparound=False
"""The front end of the step for another library's tensors, which it finds through DLPack.

It raises no error for a tensor that the kernels cannot take. It gives the reason, so that the
caller can leave that one tensor to its own library.
"""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport INFINITY
from libc.string cimport memcpy

from fastdl._core.loops cimport FDL_FLOAT32
from fastdl._core.overlap cimport (
    Access,
    access_at,
    access_count,
    add_access,
    allocate_check,
    find_overlaps,
    free_check,
    views_overlap,
)
from fastdl._core.views cimport OTHER_PRECISION, overlaps_itself, same_shape, value_count
from fastdl.optim._elementwise cimport free_tilings, plan_traversal
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM
from fastdl.optim._update cimport add_operands, take_step

# How a reason refers to each entry of a row.
ROW_SUBJECTS = ("it", "its gradient", "its state", "its state", "its state", "its step count")


cdef class TensorStep:
    """One step of up to `count` parameters. The caller keeps their tensors alive.

    Call `describe` for each parameter, then `find_overlapping`, then `leave_out` for each
    described parameter that the kernels must not update, and then `run`.
    """

    def __cinit__(self, Exchange exchange not None, Py_ssize_t count):
        self.exchange = exchange
        self.tensors = <Tensor*>PyMem_Calloc(count, sizeof(Tensor) + sizeof(View))
        if not self.tensors:
            raise MemoryError
        self.counters = <View*>(self.tensors + count)
        self.count = count
        allocate_check(&self.overlap_check, count * ROW_LENGTH)

    def __dealloc__(self):
        free_tilings(self.tensors, self.count)
        PyMem_Free(self.tensors)
        free_check(&self.overlap_check)

    cdef str describe(self, Py_ssize_t k, list row, Py_ssize_t step):
        """Takes parameter k's row, whose unused entries are None.

        `step` counts from 1, and is used if the row has no counter. Returns None, or else what is
        wrong with the row, which is then left out. Any dtype is described: see `precision`.
        """
        cdef Tensor* tensor = &self.tensors[k]
        cdef int operand
        for operand in range(FDL_OPERANDS):
            if row[operand] is None:
                continue
            problem = self.exchange.describe(row[operand], &tensor.operands[operand])
            if problem is not None:
                return f"{ROW_SUBJECTS[operand]} {problem}"
            if not same_shape(&tensor.operands[operand], &tensor.operands[<int>FDL_PARAM]):
                return f"{ROW_SUBJECTS[operand]} has another shape"
            if tensor.operands[operand].precision != self.precision(k):
                return f"{ROW_SUBJECTS[operand]} has another dtype"
        tensor.step = step
        problem = None if row[COUNTER] is None else self.describe_counter(k, row[COUNTER])
        if problem is None:
            plan_traversal(tensor)
        if tensor.tiling:
            for operand in range(FDL_OPERANDS):
                if operand == FDL_GRAD or row[operand] is None:
                    continue
                if overlaps_itself(&tensor.operands[operand]):
                    problem = f"{ROW_SUBJECTS[operand]} has elements that share memory"
        if problem is not None:
            self.leave_out(k)
            return problem

        # The other library writes the parameter before it has read all of the gradient. If the two
        # were the same view, the loops' result would therefore differ from that library's.
        add_operands(
            &self.overlap_check, tensor, owner=k, checked_operands=FDL_OPERANDS,
            gradient_may_alias=False,
        )
        if self.counters[k].data:
            add_access(&self.overlap_check, &self.counters[k], written=True, owner=k, role=COUNTER)
        return None

    cdef str describe_counter(self, Py_ssize_t k, object counter):
        cdef View* view = &self.counters[k]
        problem = self.exchange.describe(counter, view)
        if problem is not None:
            return f"its step count {problem}"
        if view.precision == OTHER_PRECISION or value_count(view) != 1:
            return "its step count is not one float32 or float64 number"
        cdef double steps_taken = read_counter(view)
        if not 0 <= steps_taken < 2.0**62 or steps_taken != <Py_ssize_t>steps_taken:
            return f"its step count is {steps_taken}"
        self.tensors[k].step = <Py_ssize_t>steps_taken + 1
        return None

    cdef int precision(self, Py_ssize_t k) noexcept:
        """The parameter's precision. One with OTHER_PRECISION must be left out."""
        return self.tensors[k].operands[<int>FDL_PARAM].precision

    cdef bint is_contiguous_alike(self, Py_ssize_t k) noexcept:
        """Whether the operands have no gaps, and the same order in memory."""
        return self.tensors[k].tiling == NULL

    cdef bint operands_overlap(self, Py_ssize_t k) except -1:
        """Whether two of the parameter's own operands share memory."""
        cdef const View* operands = self.tensors[k].operands
        cdef int first, second
        for first in range(FDL_OPERANDS):
            for second in range(first):
                if operands[first].data and operands[second].data:
                    if views_overlap(&operands[first], &operands[second]):
                        return True
        return False

    cdef set find_overlapping(self):
        """The indices of the parameters that have a tensor which is part of an overlap."""
        cdef set indices = set()
        cdef const Access* access
        cdef size_t k
        if find_overlaps(&self.overlap_check):
            for k in range(access_count(&self.overlap_check)):
                access = access_at(&self.overlap_check, k)
                if access.overlaps:
                    indices.add(access.owner)
        return indices

    cdef void leave_out(self, Py_ssize_t k) noexcept:
        """Makes `run` leave the parameter and its counter alone. It stays in the overlap check."""
        self.tensors[k].size = 0
        self.tensors[k].step = 0

    cdef void advance_counter(self, Py_ssize_t k) noexcept:
        if self.counters[k].data:
            write_counter(&self.counters[k], read_counter(&self.counters[k]) + 1)

    cdef int run(self, Rule rule, double lr, double weight_decay) except -1:
        """Updates the parameters, and advances their counters. `rule` must not check gradients."""
        cdef Py_ssize_t k
        for k in range(self.count):
            self.tensors[k].weight_decay = weight_decay
            # The counters come first, while they are still in cache.
            if self.tensors[k].step:
                self.advance_counter(k)
        take_step(self.tensors, self.count, rule, lr, max_grad_norm=INFINITY, names=None)
        return 0


# Counters are read and written with memcpy, because they may be unaligned.

cdef inline double read_counter(const View* counter) noexcept:
    cdef float narrow = 0
    cdef double wide = 0
    if counter.precision == FDL_FLOAT32:
        memcpy(&narrow, counter.data, sizeof(narrow))
        return narrow
    memcpy(&wide, counter.data, sizeof(wide))
    return wide


cdef inline void write_counter(const View* counter, double wide) noexcept:
    cdef float narrow = <float>wide
    if counter.precision == FDL_FLOAT32:
        memcpy(counter.data, &narrow, sizeof(narrow))
    else:
        memcpy(counter.data, &wide, sizeof(wide))
