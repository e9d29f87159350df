"""Nested NumPy parameters, which are checked afresh at each call."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from fastdl._core.arrays cimport check_dtype, check_shape, updatable_floats
from fastdl._core.overlap cimport (
    Access,
    allocate_check,
    find_overlaps,
    free_check,
    overlap_error,
    overlapping_pair,
    start_check,
)
from fastdl._core.views cimport View, describe_array
from fastdl.optim._elementwise cimport free_tilings, plan_traversal
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM, FDL_STATE, FDL_STATE_SLOTS
from fastdl.optim._update cimport add_operands, readable_gradient

import numpy as np

cnp.import_array()

cdef object NoneType = type(None)


cdef class ParameterSet:
    """The arrays that an optimizer or an average updates. One call may use them at a time."""

    def __dealloc__(self):
        PyMem_Free(self._tensors)
        free_check(&self._overlap_check)

    def _bind(self, params, str root, str input_root):
        """Takes the parameters. Messages call them `root`, and their inputs `input_root`."""
        if self._tree is not None or self._tensors:
            raise RuntimeError(f"this {type(self).__name__} is already initialized")
        cdef Tree tree = Tree(params)
        cdef Py_ssize_t k
        self._names = tree.names(root)
        self._input_names = tree.names(input_root)
        leaves = tree.flatten(params, root)
        arrays = [updatable_floats(leaf, name) for leaf, name in zip(leaves, self._names)]
        if not arrays:
            raise ValueError(f"{root} holds no arrays")
        self._templates = tuple([np.broadcast_to(a.dtype.type(0), a.shape) for a in arrays])

        self._tensors = <Tensor*>PyMem_Calloc(len(arrays), sizeof(Tensor))
        if not self._tensors:
            raise MemoryError
        self._count = len(arrays)
        allocate_check(&self._overlap_check, 2 * self._count)
        for k in range(self._count):
            self._tensors[k].operands[<int>FDL_PARAM] = describe_array(arrays[k])
        self._refuse_overlaps()

        self._arrays = [None] * self._count
        self._inputs = [None] * self._count
        self._params = params
        self._input_root = input_root
        self._tree = tree

    def _current(self):
        """The arrays that the containers hold now, checked."""
        arrays = self._tree.flatten(self._params, "params")
        return [self._checked_parameter(arrays[k], k) for k in range(self._count)]

    cdef ndarray _checked_parameter(self, object value, Py_ssize_t k):
        cdef str name = <str>self._names[k]
        cdef ndarray param = updatable_floats(value, name)
        check_shape(param, name, <ndarray>self._templates[k], "the array that it replaced")
        check_dtype(param, name, <ndarray>self._templates[k], "the array that it replaced")
        return param

    cdef int _check_initialized(self) except -1:
        if self._tree is None:
            raise RuntimeError(f"this {type(self).__name__} is not initialized")
        return 0

    cdef int _acquire(self) except -1:
        # The GIL makes this atomic. Waiting on a lock would hide a race between two steps, whose
        # order decides the result.
        self._check_initialized()
        if self._busy:
            raise RuntimeError(f"this {type(self).__name__} is in use by another call")
        self._busy = True
        return 0

    cdef void _release(self) noexcept:
        cdef Py_ssize_t k
        free_tilings(self._tensors, self._count)
        for k in range(self._count):
            self._arrays[k] = None
            self._inputs[k] = None
        self._busy = False

    cdef int _describe(self, object inputs, tuple state) except -1:
        """Checks the parameters and their inputs, and fills in `_tensors`.

        `state` has an entry for each state slot: a tuple with an array per parameter, or None.
        A parameter whose input is None is left alone.
        """
        cdef View* operands
        cdef ndarray param
        cdef Py_ssize_t k
        cdef int slot
        self._tree.collect(self._params, self._arrays, "params", ())
        self._tree.collect(inputs, self._inputs, self._input_root, NoneType)
        # Converting an input can run any Python code, so all of it comes before the checks.
        for k in range(self._count):
            if self._inputs[k] is not None:
                self._inputs[k] = readable_gradient(
                    self._inputs[k], <str>self._input_names[k], <ndarray>self._templates[k]
                )
        for k in range(self._count):
            param = self._checked_parameter(self._arrays[k], k)
            operands = self._tensors[k].operands
            operands[<int>FDL_PARAM] = describe_array(param)
            if self._inputs[k] is None:
                operands[<int>FDL_GRAD].data = NULL
                self._tensors[k].size = 0
                continue
            check_shape(
                <ndarray>self._inputs[k], <str>self._input_names[k], param, <str>self._names[k]
            )
            operands[<int>FDL_GRAD] = describe_array(<ndarray>self._inputs[k])
            for slot in range(FDL_STATE_SLOTS):
                if state[slot] is None:
                    operands[FDL_STATE + slot].data = NULL
                else:
                    operands[FDL_STATE + slot] = describe_array(<ndarray>(<tuple>state[slot])[k])
            plan_traversal(&self._tensors[k])
        return self._refuse_overlaps()

    cdef int _refuse_overlaps(self) except -1:
        cdef Access* written = NULL
        cdef Access* other = NULL
        cdef Py_ssize_t k
        start_check(&self._overlap_check)
        for k in range(self._count):
            # The state is private, so only the operands before it can overlap.
            add_operands(
                &self._overlap_check, &self._tensors[k], owner=k, checked_operands=FDL_STATE,
                gradient_may_alias=True,
            )
        if not find_overlaps(&self._overlap_check):
            return 0
        overlapping_pair(&self._overlap_check, &written, &other)
        other_names = self._input_names if other.role == FDL_GRAD else self._names
        raise overlap_error(self._names[written.owner], other_names[other.owner])
