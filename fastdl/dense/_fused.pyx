"""Many whole training steps in one call, without the GIL and without allocating.

A fused step never stores the weights' gradients: the optimizer takes each strip of them as it is
made. It gives the same bits as `Chain.forward`, `Chain.backward` and `Optimizer.step` in turn.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport isfinite
from libc.stdint cimport int64_t
from numpy cimport ndarray

from fastdl.dense._chain cimport BatchCost, Chain
from fastdl.dense._loops cimport (
    FDL_LAYER_PARAMS,
    FDL_WEIGHTS,
    fdl_batch,
    fdl_layer,
    fdl_param_update,
    fdl_update,
)
from fastdl.optim._elementwise cimport Tensor
from fastdl.optim._loops cimport FDL_PARAM, FDL_STATE, FDL_STATE_SLOTS
from fastdl.optim._step cimport Stepper
from fastdl.optim._update cimport set_scalars

import numpy as np

from fastdl.dense.network import BATCHNORM_DECAY

cnp.import_array()


def take_fused_steps(
    Chain chain not None, Stepper optimizer not None, order, edges, double l2, double dropout
):
    """Trains on the batches order[edges[i]:edges[i + 1]], for as long as it can fuse the steps.

    It takes no step if the optimizer clips, or if an array is laid out unlike its state. It stops
    before a batch whose cost is not finite, or whose gradients may not be. It asks the optimizer
    for all of the learning rates before the first step.

    Args:
        l2: Divided by a batch's weight, it is the coefficient of the weights' penalty.

    Returns:
        A row for each batch that it took, with what `Chain.forward` would have returned.
    """
    cdef ndarray rows = np.ascontiguousarray(order, np.int64)
    cdef ndarray batch_edges = np.ascontiguousarray(edges, np.int64)
    cdef size_t batches = len(batch_edges) - 1, taken
    cdef ndarray rates, costs = np.empty((batches, 3))
    if not optimizer._can_fuse(batches):
        return costs[:0]
    cdef FusedUpdate update = FusedUpdate(chain, optimizer, l2)
    chain.prepare(largest_batch(<int64_t*>batch_edges.data, batches), dropout, l2 != 0)
    optimizer._begin_fused_steps(chain.grads)
    try:
        if not update.pair_up():
            return costs[:0]
        rates = optimizer._next_rates(batches)
        with nogil:
            taken = update.run(
                <int64_t*>rows.data, <int64_t*>batch_edges.data, batches,
                <double*>rates.data, <BatchCost*>costs.data,
            )
    finally:
        optimizer._end_fused_steps(update.last_norm if update.has_norm else None)
    return costs[:taken]


cdef inline fdl_batch batch_at(const int64_t* rows, const int64_t* edges, size_t i) noexcept nogil:
    return fdl_batch(rows=rows + edges[i], first_row=0, size=edges[i + 1] - edges[i])


cdef size_t largest_batch(const int64_t* edges, size_t batches) noexcept:
    cdef size_t largest = 1, i
    for i in range(batches):
        largest = max(largest, <size_t>(edges[i + 1] - edges[i]))
    return largest


cdef class FusedUpdate:
    """Pairs each of the optimizer's tensors with its place among the chain's parameters."""

    cdef Chain chain
    cdef Stepper optimizer
    cdef double l2, last_norm
    cdef bint has_norm
    cdef fdl_update update
    cdef size_t places  # FDL_LAYER_PARAMS for each layer.
    cdef fdl_param_update* params
    cdef Tensor** tensors  # NULL where a layer lacks the parameter.

    def __cinit__(self, Chain chain, Stepper optimizer, double l2):
        self.chain, self.optimizer, self.l2 = chain, optimizer, l2
        self.places = chain.chain.depth * FDL_LAYER_PARAMS
        self.params = <fdl_param_update*>PyMem_Calloc(self.places, sizeof(fdl_param_update))
        self.tensors = <Tensor**>PyMem_Calloc(self.places, sizeof(Tensor*))
        if not (self.params and self.tensors):
            raise MemoryError
        self.update.params = self.params
        self.update.running_decay = BATCHNORM_DECAY

    def __dealloc__(self):
        PyMem_Free(self.params)
        PyMem_Free(self.tensors)

    cdef bint pair_up(self) noexcept:
        """Returns whether the two have the very same arrays, each contiguous with its state."""
        cdef Py_ssize_t paired = 0
        cdef const fdl_layer* layers = self.chain.chain.layers
        cdef size_t place
        cdef int slot
        for place in range(self.places):
            data = layers[place // FDL_LAYER_PARAMS].params[place % FDL_LAYER_PARAMS]
            if not data:
                continue
            tensor = self.tensors[place] = self.tensor_at(data)
            if not tensor or tensor.tiling:
                return False
            for slot in range(FDL_STATE_SLOTS):
                self.params[place].state[slot] = tensor.operands[FDL_STATE + slot].data
            paired += 1
        self.update.formula = self.optimizer._rule.formula
        return paired == self.optimizer._count

    cdef Tensor* tensor_at(self, const char* data) noexcept:
        cdef Py_ssize_t k
        for k in range(self.optimizer._count):
            if self.optimizer._tensors[k].operands[<int>FDL_PARAM].data == data:
                return &self.optimizer._tensors[k]
        return NULL

    cdef size_t run(
        self, const int64_t* rows, const int64_t* edges, size_t batches, const double* rates,
        BatchCost* costs,
    ) noexcept nogil:
        """Returns how many batches it took."""
        cdef size_t i
        cdef double strength
        for i in range(batches):
            self.chain.step.next_batch = batch_at(rows, edges, min(i + 1, batches - 1))
            costs[i] = self.chain.run_forward(batch_at(rows, edges, i), self.optimizer._steps)
            if not costs[i].weight:
                continue
            strength = self.l2 / costs[i].weight
            if not isfinite(costs[i].loss + strength * costs[i].weight_squares):
                return i
            if not self.chain.run_backward():
                return i
            self.plan_update(rates[0], strength)
            # Only the last update's norm can be read. With sample weights, any may be the last.
            self.has_norm = i == batches - 1 or self.chain.chain.loss.weights != NULL
            self.update.measures = self.has_norm
            self.last_norm = self.chain.run_update(&self.update)
            self.optimizer._steps += 1
            rates += 1
        return batches

    cdef void plan_update(self, double rate, double l2_strength) noexcept nogil:
        cdef size_t k, place
        self.optimizer._number_the_step()
        for k in range(self.chain.chain.depth):
            self.tensors[k * FDL_LAYER_PARAMS + FDL_WEIGHTS].l2 = l2_strength
        set_scalars(self.optimizer._tensors, self.optimizer._count, self.optimizer._rule, rate)
        for place in range(self.places):
            if self.tensors[place]:
                self.params[place].scalars = self.tensors[place].scalars
