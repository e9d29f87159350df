"""The kernel calls of one forward and backward pass, bound once to buffers for one batch size."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.data._gather import take
from fastdl.data._permute import first_state
from fastdl.dense import _activations as activations
from fastdl.dense._product import multiply
from fastdl.dense.blas import Split
from fastdl.dense.inputs import Examples, InputBuffer, Matrix
from fastdl.dense.network import BATCHNORM_EPS, Activation, Arrays, Dense, Network, Normalization
from fastdl.norm import _batchnorm as batchnorm
from fastdl.norm._running import accumulate


class _Batch:
    """What changes from step to step.

    The bound calls refer to this and not to the tape, so that a tape is freed without a cycle.
    """

    rows: Array
    step: int
    sparse_x: Matrix

    def __init__(self) -> None:
        self.saved: dict[Normalization, batchnorm.Saved] = {}


class Tape:
    """Computes the gradients of a batch into `grads`. With dense X it allocates no array to do so.

    Each `_bind_` method adds one layer's forward and backward calls. It takes the layer's input x,
    of shape (batch size, width), and the buffer dx for x's gradient. A product writes new buffers
    in both directions. BatchNorm writes a new output, because its backward pass reads x again.
    Everything else works in place.
    """

    def __init__(
        self,
        network: Network,
        grads: Arrays,
        examples: Examples,
        *,
        batch_size: int,
        dropout: float,
        seed: int,
        split: Split,
    ) -> None:
        self._network, self._grads, self._examples = network, grads, examples
        self._batch_size, self._dropout, self._seed, self._split = batch_size, dropout, seed, split
        self._forward: list[Callable[[], object]] = []
        self._backward: list[Callable[[], object]] = []
        self._running_statistics: list[tuple[Normalization, Array, Array]] = []
        self._batch = _Batch()
        self._targets = np.empty((batch_size, *examples.targets.shape[1:]), examples.targets.dtype)
        self._sample_weight: Array | None = None
        if examples.sample_weight is not None:
            self._sample_weight = np.empty(batch_size, network.dtype)

        _, *layers = network.layers()
        is_dense = isinstance(examples.X, np.ndarray)
        x, dx = self._bind_first_product() if is_dense else self._bind_sparse_first_product()
        for layer in layers:
            if isinstance(layer, Dense):
                x, dx = self._bind_product(layer, x, dx)
            elif isinstance(layer, Normalization):
                x = self._bind_normalization(layer, x, dx)
            else:
                self._bind_activation(layer, x, dx)
        self._outputs = x
        self._backward.reverse()

    def run(self, rows: Array, step: int) -> tuple[float, float]:
        """Returns the mean loss of these rows and their total weight. `step` picks the dropout.

        If the weight is 0, it computes nothing.
        """
        self._batch.rows, self._batch.step = rows, step
        weight = float(len(rows))
        if self._sample_weight is not None:
            take(self._examples.sample_weight, rows, out=self._sample_weight)
            weight = float(self._sample_weight.sum())
            if not weight:
                return 0.0, 0.0
        take(self._examples.targets, rows, out=self._targets)
        for call in self._forward:
            call()
        loss = self._network.loss.value_and_gradient(
            self._outputs, self._targets, self._sample_weight, 1 / weight
        )
        for call in self._backward:
            call()
        return loss, weight

    def update_running_statistics(self, decay: float) -> None:
        """Blends the last batch's statistics into BatchNorm's running ones."""
        for layer, mean, var in self._running_statistics:
            accumulate(self._batch.saved[layer], mean, var, decay, 1 - decay)

    def _new_buffer(self, width: int) -> Array:
        return empty(self._batch_size, width, self._network.dtype)

    def _product_buffers(self, layer: Dense) -> tuple[Array, Array]:
        weights = self._network.params["weights"]
        z = self._new_buffer(weights[layer.depth].shape[1])
        is_last = layer.depth == len(weights) - 1  # The loss overwrites z with its gradient.
        return z, z if is_last else self._new_buffer(z.shape[1])

    def _bind_first_product(self) -> tuple[Array, Array]:
        X, batch, network = self._examples.X, self._batch, self._network
        inputs = InputBuffer(X, self._batch_size, network.dtype, network.input_moments)
        self._forward += [lambda: take(X, batch.rows, out=inputs.raw), inputs.convert]
        return self._bind_product(Dense(0), inputs.values, dx=None)

    def _bind_sparse_first_product(self) -> tuple[Array, Array]:
        X, batch = self._examples.X, self._batch
        W, dW = self._network.params["weights"][0], self._grads["weights"][0]
        z, dz = self._product_buffers(Dense(0))

        def forward() -> None:
            batch.sparse_x = X[batch.rows].astype(W.dtype, copy=False)
            np.copyto(z, batch.sparse_x @ W)

        self._forward.append(forward)
        self._backward.append(lambda: np.copyto(dW, batch.sparse_x.T @ dz))
        return z, dz

    def _bind_product(self, layer: Dense, x: Array, dx: Array | None) -> tuple[Array, Array]:
        W, dW = self._network.params["weights"][layer.depth], self._grads["weights"][layer.depth]
        z, dz = self._product_buffers(layer)
        by_rows = True  # Each thread then writes the part of dW that it will update.
        self._forward.append(partial(multiply, x, W, z, *self._split))
        self._backward.append(partial(multiply, x.T, dz, dW, *self._split, by_rows))
        if dx is not None:
            self._backward.append(partial(multiply, dz, W.T, dx, *self._split))
        return z, dz

    def _bind_activation(self, layer: Activation, x: Array, dx: Array) -> None:
        bias = self._network.params["biases"][layer.depth] if layer.has_bias else None
        dbias = self._grads["biases"][layer.depth] if layer.has_bias else None
        forward = partial(activations.activate, x, bias, layer.kind)
        backward = partial(activations.activate_backward, dx, x, dbias, layer.kind)
        if layer.has_dropout and self._dropout:
            batch, dropout = self._batch, self._dropout
            layer_seed = first_state(self._seed, layer.depth)
            self._forward.append(lambda: forward(dropout, first_state(layer_seed, batch.step)))
            self._backward.append(lambda: backward(dropout, first_state(layer_seed, batch.step)))
        elif layer.has_bias or layer.kind != "identity":
            self._forward.append(forward)
            self._backward.append(backward)

    def _bind_normalization(self, layer: Normalization, x: Array, dx: Array) -> Array:
        gamma, beta, running_mean, running_var = self._network.batchnorm_arrays(layer)
        dgamma = self._grads["gammas"][layer.depth]
        dbeta = self._grads[layer.beta_list][layer.depth]
        y, table = self._new_buffer(x.shape[1]), batchnorm.new_table(x.shape[1])
        saved, relu = self._batch.saved, layer.relu

        def forward() -> None:
            _, saved[layer] = batchnorm.forward(
                x,
                gamma,
                beta,
                eps=BATCHNORM_EPS,
                relu=relu,
                out=y,
                table=table,
                detect_changes=False,
            )

        self._forward.append(forward)
        self._backward.append(lambda: batchnorm.backward(dx, saved[layer], dx, dgamma, dbeta))
        self._running_statistics.append((layer, running_mean, running_var))
        return y
