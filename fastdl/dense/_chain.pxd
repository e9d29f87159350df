from libc.stdint cimport uint64_t
from numpy cimport ndarray

from fastdl.dense._binding cimport Binding
from fastdl.dense._loops cimport fdl_batch, fdl_step, fdl_update


cdef struct BatchCost:
    double weight  # The batch's total weight. If it is 0, nothing was computed.
    double loss  # The weighted mean.
    double weight_squares  # Σ‖W‖², or 0 if it was not asked for.


cdef class Chain(Binding):
    cdef readonly dict grads
    cdef fdl_step step
    cdef ndarray memory, batch_rows, layer_seeds, dropout_keys
    cdef size_t memory_size

    cdef int prepare(self, size_t batch_size, double dropout, bint sums_weights) except -1
    cdef BatchCost run_forward(self, fdl_batch batch, uint64_t step_number) noexcept nogil
    cdef bint run_backward(self) noexcept nogil
    cdef double run_update(self, const fdl_update* update) noexcept nogil
