"""Updates the moving average of a model's arrays, in one pass over memory."""

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport expm1, log

from fastdl._core.loops cimport FDL_FLOAT64
from fastdl._core.scalars cimport check_below_one, check_flag
from fastdl.optim._elementwise cimport Tensor, apply_formula
from fastdl.optim._loops cimport FDL_AVERAGE, FDL_PARAM, FDL_STATE
from fastdl.optim._parameters cimport ParameterSet

import numpy as np

from fastdl._core.arrays import as_floats
from fastdl._core.buffers import zeros_beside
from fastdl._core.tree import Tree

# Rounding can leave an average about 1 / (2 * weight) units in the last place off. For smaller
# weights than this, a float32 average keeps its rounding error in a second array, the residual,
# which costs two thirds more memory traffic. Float64 has digits to spare.
cdef double MIN_WEIGHT_WITHOUT_RESIDUAL = 1.0 / 128


cdef class Averager(ParameterSet):
    """The compiled half of `fastdl.EMA`. No signal handler runs in the middle of its update."""

    cdef readonly double beta
    cdef readonly bint bias_correction
    cdef public Py_ssize_t steps
    cdef readonly tuple residuals

    def __init__(self, beta, bias_correction):
        self.beta = check_below_one(beta, "beta")
        self.bias_correction = check_flag(bias_correction, "bias_correction")

    def allocate(self, example):
        """Starts averages of zeros that nest like `example`, and returns that as float arrays."""
        tree = Tree(example)
        arrays = list(map(as_floats, tree.flatten(example, "values"), tree.names("values")))
        # A number is read back as a Python float, so its average keeps that many digits.
        templates = [array if array.ndim else np.zeros(()) for array in arrays]
        self.residuals = zeros_beside(templates)
        self._bind(tree.unflatten(zeros_beside(templates)), "the average", "values")
        return tree.unflatten(arrays)

    def update(self, values):
        if self._tree is None:
            values = self._allocate_exclusively(values)
        if self.steps == PY_SSIZE_T_MAX:
            raise OverflowError(f"the count of updates has reached its limit of {self.steps}")
        self._acquire()
        try:
            self._move(values, self._next_weight())
            self.steps += 1
        finally:
            self._release()

    def snapshot(self, bint with_residuals):
        """The count of updates, and nested copies of the averages and residuals or else None."""
        if not self.steps:
            return 0, None, None
        self._acquire()
        try:
            averages = [a.copy("K") if a.ndim else float(a) for a in self._current()]
            residuals = None
            if with_residuals:
                residuals = self._tree.unflatten([array.copy() for array in self.residuals])
            return self.steps, self._tree.unflatten(averages), residuals
        finally:
            self._release()

    cdef object _allocate_exclusively(self, object example):
        if self._busy:
            raise RuntimeError("this EMA is in use by another call")
        self._busy = True
        try:
            return self.allocate(example)
        finally:
            self._busy = False

    cdef double _next_weight(self) noexcept:
        # The corrected average itself is kept, so that a constant comes out exactly in any dtype.
        if not self.bias_correction:
            return 1 - self.beta
        if self.steps == 0 or self.beta == 0:
            return 1
        return (1 - self.beta) / -expm1((self.steps + 1) * log(self.beta))

    cdef int _move(self, object values, double weight) except -1:
        """average ← (1 - weight)·average + weight·value"""
        cdef Tensor* tensor
        cdef Py_ssize_t k
        self._describe(values, (self.residuals, None, None))
        for k in range(self._count):
            if self._inputs[k] is None:
                raise TypeError(f"{self._input_names[k]} must hold real numbers, not None")
            tensor = &self._tensors[k]
            tensor.scalars.decay1 = 1 - weight
            tensor.scalars.weight1 = weight
            is_float64 = tensor.operands[<int>FDL_PARAM].precision == FDL_FLOAT64
            if is_float64 or weight >= MIN_WEIGHT_WITHOUT_RESIDUAL:
                tensor.operands[<int>FDL_STATE].data = NULL
        apply_formula(self._tensors, self._count, FDL_AVERAGE)
        return 0
