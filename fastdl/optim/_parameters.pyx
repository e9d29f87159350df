"""Checks a whole model's arrays at each call, and lets in one call at a time."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.object cimport PyObject

from fastdl._core.arrays cimport check_dtype, check_shape, writable_floats
from fastdl.optim._elementwise cimport describe, forget, readable_floats
from fastdl.optim._loops cimport FDL_GRAD, FDL_OPERANDS, FDL_PARAM, FDL_STATE

from contextlib import contextmanager

import numpy as np

cnp.import_array()

cdef object NoneType = type(None)


cdef class ParameterSet:
    """Nested arrays to update, and room for one job over them all."""

    def __dealloc__(self):
        PyMem_Free(self._tensors)

    def _bind(self, params, str root, str input_root):
        if self._tree is not None:
            raise RuntimeError(f"this {type(self).__name__} is already initialized")
        cdef Tree tree = Tree(params)
        self._names, self._input_names = tree.names(root), tree.names(input_root)
        arrays = [writable_floats(a, n) for a, n in zip(tree.flatten(params, root), self._names)]
        if not arrays:
            raise ValueError(f"{root} holds no arrays")
        self._templates = tuple([np.broadcast_to(a.dtype.type(0), a.shape) for a in arrays])
        self._written = WrittenSet(arrays, self._names)
        self._written.check_own()
        self._tensors = <Tensor*>PyMem_Calloc(len(arrays), sizeof(Tensor))
        if not self._tensors:
            raise MemoryError
        self._arrays, self._inputs, self._count = arrays, [None] * len(arrays), len(arrays)
        self._params, self._input_root, self._tree = params, input_root, tree

    def _current(self):
        """The arrays that the containers hold now, checked."""
        arrays = self._tree.flatten(self._params, "params")
        return [self._checked(arrays[k], k) for k in range(self._count)]

    cdef ndarray _checked(self, object value, Py_ssize_t k):
        cdef str name = <str>self._names[k]
        cdef ndarray param = writable_floats(value, name)
        check_shape(param, name, <ndarray>self._templates[k], "the array that it replaced")
        check_dtype(param, name, <ndarray>self._templates[k], "the array that it replaced")
        return param

    @contextmanager
    def _exclusively(self):
        self._acquire()
        try:
            yield
        finally:
            self._release()

    cdef int _check_initialized(self) except -1:
        if self._tree is None:
            raise RuntimeError(f"this {type(self).__name__} is not initialized")
        return 0

    cdef int _acquire(self) except -1:
        # The GIL makes this atomic. A lock would hide a race whose order decides the result.
        self._check_initialized()
        if self._busy:
            raise RuntimeError(f"this {type(self).__name__} is in use by another call")
        self._busy = True
        return 0

    cdef void _release(self) noexcept:
        cdef Py_ssize_t k
        forget(self._tensors, self._count)
        for k in range(self._count):
            self._arrays[k] = self._inputs[k] = None
        self._busy = False

    cdef int _describe(self, object inputs, tuple state) except -1:
        """Checks the parameters that the containers hold now, and pairs them with `inputs`."""
        cdef PyObject* arrays[<int>FDL_OPERANDS]
        cdef ndarray param
        cdef Py_ssize_t k
        cdef int slot
        cdef str name
        self._tree.collect(self._params, self._arrays, "params", ())
        self._tree.collect(inputs, self._inputs, self._input_root, NoneType)
        for k in range(self._count):  # Converting can run any code, so it precedes the checks.
            if self._inputs[k] is not None:
                self._inputs[k] = readable_floats(
                    self._inputs[k], <str>self._input_names[k], <ndarray>self._templates[k]
                )
        for k in range(self._count):
            name, param = <str>self._names[k], self._checked(self._arrays[k], k)
            self._tensors[k].size = 0
            if self._inputs[k] is None:
                continue
            check_shape(<ndarray>self._inputs[k], <str>self._input_names[k], param, name)
            arrays[<int>FDL_PARAM] = <PyObject*>param
            arrays[<int>FDL_GRAD] = <PyObject*>self._inputs[k]
            for slot in range(FDL_OPERANDS - FDL_STATE):
                arrays[FDL_STATE + slot] = NULL
                if state[slot] is not None:
                    arrays[FDL_STATE + slot] = <PyObject*>(<tuple>state[slot])[k]
            describe(&self._tensors[k], arrays)
        self._written.check_own()
        for k in range(self._count):
            if self._inputs[k] is not None:
                self._written.check_read(<ndarray>self._inputs[k], <str>self._input_names[k], k)
        return 0
