"""Runs the chain of src_c/dense/, which this module links, without the GIL."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t

from fastdl._core.outputs cimport new_output
from fastdl._core.runtime cimport release_gil, restore_gil
from fastdl.data._permute cimport absorb, first_state
from fastdl.dense cimport _loops as loops
from fastdl.dense._product cimport new_scratch, scratch_start

import numpy as np

cnp.import_array()


cdef class Chain(Binding):
    """A network's forward and backward passes, on batches of one data set.

    Args:
        grads: Where `backward` stores the gradients. It nests like the network's parameters.
        seed: Decides the dropout masks.
    """

    def __init__(self, network, examples, dict grads not None, seed):
        Binding.__init__(self, network, *examples)
        self.grads = grads
        seeds = [first_state(seed, k) for k in range(self.chain.depth)]
        self.layer_seeds = np.array(seeds, np.uint64)
        self.dropout_keys = np.zeros_like(self.layer_seeds)
        self.step.dropout_keys = <uint64_t*>self.dropout_keys.data

    def forward(self, rows, uint64_t step_number, double dropout=0, bint sums_weights=False):
        """Returns the total weight of these rows, their mean loss, and Σ‖W‖² if it is asked for.

        If the weight is 0, it computes nothing. `step_number` picks the dropout masks.
        """
        cdef BatchCost cost
        self.batch_rows = np.ascontiguousarray(rows, np.int64)
        cdef fdl_batch batch = fdl_batch(<int64_t*>self.batch_rows.data, 0, len(self.batch_rows))
        self.prepare(batch.size, dropout, sums_weights)
        with nogil:
            cost = self.run_forward(batch, step_number)
        return cost.weight, cost.loss, cost.weight_squares

    def backward(self):
        """Stores the gradients of the last forward pass's mean loss in `grads`."""
        with nogil:
            self.run_backward()
            loops.fdl_chain_store_weight_gradients(&self.chain, &self.step)

    def update_running_statistics(self, double decay):
        """Blends the last forward pass's statistics into BatchNorm's running ones."""
        loops.fdl_chain_update_running_statistics(&self.chain, self.step.batch.size, decay)

    cdef int prepare(self, size_t batch_size, double dropout, bint sums_weights) except -1:
        """Binds the network as it is now, with room for batches of up to this size."""
        self.bind_network(self.grads)
        self.chain.capacity = batch_size
        cdef size_t size = loops.fdl_chain_lay_out(&self.chain, NULL)
        if self.memory is None or size > self.memory_size:
            self.memory = None  # Frees it first.
            self.memory, self.memory_size = new_scratch(size), size
        loops.fdl_chain_lay_out(&self.chain, scratch_start(self.memory))
        self.step.dropout = dropout
        self.step.sums_weights = sums_weights
        return 0

    cdef BatchCost run_forward(self, fdl_batch batch, uint64_t step_number) noexcept nogil:
        cdef const uint64_t* seeds = <uint64_t*>self.layer_seeds.data
        cdef uint64_t* keys = <uint64_t*>self.dropout_keys.data
        cdef size_t k
        cdef double weight = loops.fdl_loss_loops_of(
            self.chain.isa, self.chain.precision
        ).total_weight(&self.chain.loss, batch)
        if not weight:
            return BatchCost(0, 0, 0)
        for k in range(self.chain.depth):
            keys[k] = absorb(absorb(0, seeds[k]), step_number)
        self.step.batch = batch
        self.step.loss_scale = 1 / weight
        cdef loops.fdl_cost cost = loops.fdl_chain_forward(&self.chain, &self.step)
        return BatchCost(weight, cost.loss, cost.weight_squares)

    cdef bint run_backward(self) noexcept nogil:
        return loops.fdl_chain_backward(&self.chain, &self.step)

    cdef double run_update(self, const fdl_update* update) noexcept nogil:
        return loops.fdl_chain_update(&self.chain, &self.step, update)


cdef class Prediction(Binding):
    """Runs a network over all rows of X as it is created. Results not asked for are None.

    Attributes:
        values: For each row, the probabilities, or for regression the last layer's outputs.
        classes: For each row, the position of the largest output.
        losses: For each row, its loss times its weight. Passing the targets asks for them.
        has_suspect_input: Whether X may hold a NaN or an infinity.
        first_overflow: The first row whose output is not finite, or None.
    """

    cdef readonly ndarray values, classes, losses
    cdef readonly bint has_suspect_input
    cdef readonly object first_overflow

    def __init__(
        self, network, X, targets=None, sample_weight=None, *, bint values=False, bint classes=False
    ):
        Binding.__init__(self, network, X, targets, sample_weight)
        self.bind_network(None)
        cdef loops.fdl_predictions results = loops.fdl_predictions(NULL, NULL, NULL)
        if values:
            self.values = self.new_result(2, self.dtype)
            results.values = self.values.data
        if classes:
            self.classes = self.new_result(1, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
            results.classes = <int64_t*>self.classes.data
        if targets is not None:
            self.losses = self.new_result(1, cnp.PyArray_DescrFromType(cnp.NPY_FLOAT64))
            results.losses = <double*>self.losses.data
        self.run(&results)

    cdef int run(self, const loops.fdl_predictions* results) except -1:
        cdef loops.fdl_prediction prediction = loops.fdl_plan_prediction(&self.chain, self.rows)
        cdef ndarray memory = new_scratch(prediction.replicas * prediction.replica_bytes)
        cdef char* start = scratch_start(memory)
        cdef size_t k, work = 0
        cdef PyThreadState* state
        for k in range(self.chain.depth):
            work += self.rows * self.chain.layers[k].inputs * self.chain.layers[k].units
        while prediction.next_row < self.rows:
            PyErr_CheckSignals()
            state = release_gil(work)
            loops.fdl_predict_next_rows(&self.chain, &prediction, results, start)
            restore_gil(state)
        self.has_suspect_input = prediction.has_suspect_input
        if prediction.first_overflow < self.rows:
            self.first_overflow = prediction.first_overflow
        return 0

    cdef ndarray new_result(self, int ndim, cnp.dtype dtype):
        """An entry for each row or, with 2 dimensions, for each output of each row."""
        cdef cnp.npy_intp[2] shape = [self.rows, self.chain.layers[self.chain.depth - 1].units]
        cdef int[2] axes = [0, 1]
        return new_output(ndim, shape, axes, dtype)
