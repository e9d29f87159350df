"""Updates the moving average of a model's arrays, in one pass over memory."""

from fastdl._core.loops cimport FDL_FLOAT64
from fastdl.optim._elementwise cimport Tensor, apply_formula
from fastdl.optim._loops cimport FDL_AVERAGE, FDL_PARAM, FDL_STATE
from fastdl.optim._parameters cimport ParameterSet

# Rounding can leave an average about 1 / (2 * weight) units in the last place off. For smaller
# weights than this, a float32 average keeps its rounding error in a second array, the residual,
# which costs two thirds more memory traffic. Float64 has digits to spare.
cdef double MIN_WEIGHT_WITHOUT_RESIDUAL = 1.0 / 128


cdef class Averager(ParameterSet):
    """The compiled half of `fastdl.EMA`."""

    cdef readonly tuple residuals

    def __init__(self, averages, tuple residuals not None):
        self._bind(averages, "the average", "values")
        self.residuals = residuals

    def move(self, values, double weight):
        """average ← (1 - weight)·average + weight·value"""
        cdef Tensor* tensor
        cdef Py_ssize_t k
        self._acquire()
        try:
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
        finally:
            self._release()
