"""Moves a model's running average, in one pass over memory."""

from fastdl._core.loops cimport FDL_FLOAT64
from fastdl.optim._elementwise cimport update
from fastdl.optim._loops cimport FDL_AVERAGE, FDL_STATE
from fastdl.optim._parameters cimport ParameterSet

# Rounding leaves a plain average about 1 / (2 * take) units off. Below this `take`, float32 keeps
# what rounding drops in a second array, at 5/3 of the traffic. Float64 has the digits to spare.
cdef double PLAIN_TAKE = 1.0 / 128


cdef class Averager(ParameterSet):
    """The compiled half of `fastdl.EMA`."""

    cdef readonly tuple residuals

    def __init__(self, averages, tuple residuals not None):
        self._bind(averages, "the average", "values")
        self.residuals = residuals

    def move(self, values, double take):
        """average ← (1 - take)·average + take·value"""
        cdef Py_ssize_t k
        self._acquire()
        try:
            self._describe(values, (self.residuals, None, None))
            for k in range(self._count):
                if self._inputs[k] is None:
                    raise TypeError(f"{self._input_names[k]} must hold real numbers, not None")
                self._tensors[k].scalars.keep1, self._tensors[k].scalars.take1 = 1 - take, take
                if take >= PLAIN_TAKE or self._tensors[k].precision == FDL_FLOAT64:
                    self._tensors[k].data[<int>FDL_STATE] = NULL
            update(self._tensors, self._count, FDL_AVERAGE)
        finally:
            self._release()
