"""The calls of one training step, bound once to buffers for one size of batch."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.data import _gather as gather
from fastdl.data._permute import first_state
from fastdl.dense import _activations as dense
from fastdl.dense._product import multiply
from fastdl.dense.blas import Cuts
from fastdl.dense.network import EPS, Activation, Arrays, Dense, Network, Normalization
from fastdl.mlp.inputs import Examples, Matrix, Scaling, loader
from fastdl.norm import _batchnorm as batchnorm
from fastdl.norm import _running as running


class Tape:
    """`run` fills `grads` for some rows of the examples. With dense X it allocates no array.

    Each layer is bound to its input x and the buffer dx for x's gradient, and returns the same two
    for its output. Only a matrix product needs a new gradient; the others work in place.
    """

    def __init__(
        self,
        network: Network,
        grads: Arrays,
        examples: Examples,
        scaling: Scaling,
        seed: int,
        rows: int,
        dropout: float,
        cuts: Cuts,
        decay: float,
    ) -> None:
        self._network, self._grads, self._examples = network, grads, examples
        self._dropout, self._seed, self._cuts, self._decay = dropout, seed, cuts, decay
        self._dtype = network.params["weights"][0].dtype
        self._new = partial(empty, rows, dtype=self._dtype)
        self._forward: list[Callable[[], object]] = []
        self._backward: list[Callable[[], object]] = []
        self._now = _Now()
        self._targets = np.empty((rows, *examples.targets.shape[1:]), examples.targets.dtype)
        self._sample_weight = (
            None if examples.sample_weight is None else np.empty(rows, self._dtype)
        )

        _, *layers = network.layers()
        x, dx = self._bind_input(rows, scaling)
        for layer in layers:
            if isinstance(layer, Dense):
                x, dx = self._bind_dense(layer, x, dx)
            elif isinstance(layer, Normalization):
                x = self._bind_normalization(layer, x, dx)
            else:
                self._bind_activation(layer, x, dx)
        self._outputs = x
        self._backward.reverse()

    def run(self, indices: Array, step: int) -> tuple[float, float]:
        """Returns the mean loss and the batch's weight. At weight 0 it does nothing."""
        now, weight = self._now, float(len(indices))
        now.indices, now.step = indices, step
        if self._sample_weight is not None:
            gather.take(self._examples.sample_weight, indices, out=self._sample_weight)
            weight = float(self._sample_weight.sum())
            if not weight:
                return 0.0, 0.0
        gather.take(self._examples.targets, indices, out=self._targets)
        for call in self._forward:
            call()
        loss = dense.loss_and_gradient(
            self._outputs, self._targets, self._sample_weight, self._network.loss, 1 / weight
        )
        for call in self._backward:
            call()
        return loss, weight

    def _bind_input(self, rows: int, scaling: Scaling) -> tuple[Array, Array]:
        X, now = self._examples.X, self._now
        if isinstance(X, np.ndarray):
            raw, x, convert = loader(X, rows, self._dtype, scaling)
            self._forward += [lambda: gather.take(X, now.indices, out=raw), convert]
            return self._bind_dense(Dense(0), x, None)
        W, dW = self._network.params["weights"][0], self._grads["weights"][0]
        z, dz = self._product_buffers(Dense(0))

        def forward() -> None:
            now.sparse_rows = X[now.indices].astype(W.dtype, copy=False)
            np.copyto(z, now.sparse_rows @ W)

        self._forward.append(forward)
        self._backward.append(lambda: np.copyto(dW, now.sparse_rows.T @ dz))
        return z, dz

    def _product_buffers(self, layer: Dense) -> tuple[Array, Array]:
        weights = self._network.params["weights"]
        z = self._new(weights[layer.depth].shape[1])
        # The loss turns the last layer's output into its own gradient.
        return z, z if layer.depth == len(weights) - 1 else self._new(z.shape[1])

    def _bind_dense(self, layer: Dense, x: Array, dx: Array | None) -> tuple[Array, Array]:
        W, dW = self._network.params["weights"][layer.depth], self._grads["weights"][layer.depth]
        z, dz = self._product_buffers(layer)
        self._forward.append(partial(multiply, x, W, z, *self._cuts))
        self._backward.append(partial(multiply, x.T, dz, dW, *self._cuts, True))
        if dx is not None:
            self._backward.append(partial(multiply, dz, W.T, dx, *self._cuts))
        return z, dz

    def _bind_activation(self, layer: Activation, x: Array, dx: Array) -> None:
        bias = self._network.params["biases"][layer.depth] if layer.biased else None
        dbias = self._grads["biases"][layer.depth] if layer.biased else None
        forward = partial(dense.activate, x, bias, layer.kind)
        backward = partial(dense.activate_backward, dx, x, dbias, layer.kind)
        if layer.drops and self._dropout:
            now, rate, seed = self._now, self._dropout, first_state(self._seed, layer.depth)
            self._forward.append(lambda: forward(rate, first_state(seed, now.step)))
            self._backward.append(lambda: backward(rate, first_state(seed, now.step)))
        elif layer.biased or layer.kind != "identity":
            self._forward.append(forward)
            self._backward.append(backward)

    def _bind_normalization(self, layer: Normalization, x: Array, dx: Array) -> Array:
        names, decay = ("gammas", layer.shifts), self._decay
        gamma, beta = (self._network.params[name][layer.depth] for name in names)
        dgamma, dbeta = (self._grads[name][layer.depth] for name in names)
        mean, var = (arrays[layer.depth] for arrays in self._network.statistics.values())
        y, table, saved = self._new(x.shape[1]), batchnorm.new_table(x.shape[1]), {}

        def forward() -> None:
            _, saved[0] = batchnorm.forward(
                x, gamma, beta, 1, EPS, layer.relu, None, None, y, False, table
            )
            running.accumulate(saved[0], mean, var, decay, 1 - decay, True)

        self._forward.append(forward)
        self._backward.append(lambda: batchnorm.backward(dx, saved[0], dx, dgamma, dbeta))
        return y


class _Now:
    """What changes from step to step. Apart from the tape, so that its calls form no cycle."""

    indices: Array
    sparse_rows: Matrix
    step: int
