"""A dense network's training step, computed in float64.

`params` holds the lists "weights", "biases", "gammas" and "betas", as `MLP.params` does.
`statistics` holds BatchNorm's running statistics, as the lists "means" and "variances".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastdl._core.types import Array
from fastdl.reference.batchnorm import Saved, batchnorm_backward, batchnorm_forward
from fastdl.reference.shuffle import first_state

Arrays = dict[str, list[Array]]


def round_to_bfloat16(values: Array) -> Array:
    """Keeps 8 bits of each float32's precision, rounding to nearest with ties to even."""
    fraction, exponent = np.frexp(values.astype(np.float32))
    return np.asarray(np.ldexp(np.rint(fraction * 256) / 256, exponent))


def multiply(a: Array, b: Array, precision: str | None = None) -> Array:
    if precision == "bfloat16":
        a, b = round_to_bfloat16(a), round_to_bfloat16(b)
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64))


def dropout_factors(shape: tuple[int, ...], dropout: float, key: int) -> Array:
    """0 for a dropped value and 1/(1 - dropout) for a kept one, from a hash of its position."""
    word = np.uint32
    hashed = np.arange(np.prod(shape), dtype=word).reshape(shape) + word(key % 2**32)
    hashed = (hashed ^ hashed >> word(16)) * word(0x85EBCA6B)
    hashed = (hashed ^ hashed >> word(13) ^ word(key >> 32)) * word(0xC2B2AE35)
    hashed ^= hashed >> word(16)
    return np.where(hashed < int(dropout * 2**32), 0, 1 / (1 - dropout))


def activate(z: Array, activation: str) -> tuple[Array, Array]:
    """The activation of z, and its derivative."""
    if activation == "relu":
        return np.maximum(z, 0), z > 0
    if activation == "tanh":
        return np.tanh(z), 1 - np.tanh(z) ** 2
    if activation == "sigmoid":
        h = np.exp(-np.logaddexp(0, -z))
        return h, h * (1 - h)
    return z, np.ones_like(z)


def losses(z: Array, targets: Array, loss: str) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to the last layer's outputs z."""
    y = targets.astype(np.float64)
    if loss == "cross_entropy":
        y = np.arange(z.shape[1]) == targets[:, None]
        log_probabilities = z - np.logaddexp.reduce(z, axis=1, keepdims=True)
        mean, each = np.exp(log_probabilities), -(y * log_probabilities)
    elif loss == "binary_cross_entropy":
        mean, each = activate(z, "sigmoid")[0], np.logaddexp(0, z) - y * z
    elif loss == "poisson":
        mean = np.exp(z)
        each = y * (np.log(np.where(y > 0, y, 1)) - z) - y + mean
    else:
        mean, each = z, (z - y) ** 2 / 2
    return each.sum(axis=1), mean - y


class _Hidden(NamedTuple):
    """What a hidden layer's forward pass leaves for its backward pass."""

    derivative: Array
    dropout_factors: Array
    batchnorm: Saved | None


def training_step(
    params: Arrays,
    statistics: Arrays,
    x: Array,
    targets: Array,
    update: Callable[[Arrays], object],
    *,
    loss: str = "cross_entropy",
    activation: str = "relu",
    batchnorm: str | None = "before",
    sample_weight: Array | None = None,
    l2: float = 0.0,
    dropout: float = 0.0,
    seed: int = 0,
    step: int = 0,
    precision: str | None = None,
) -> float:
    """One step of `MLP` on the batch x, already standardized. Returns the cost before the step.

    Args:
        targets: A class number per row for "cross_entropy", and otherwise a matrix.
        update: Takes the gradients, nested like `params`, as an optimizer's `step` does.
        step: How many steps came before. With the seed, it picks the dropout masks.
    """
    weights, biases = params["weights"], params["biases"]
    inputs, hidden = [x], []
    for k, W in enumerate(weights[:-1]):
        z, saved = multiply(inputs[k], W, precision), None
        if batchnorm == "before":
            z, saved = batchnorm_forward(z, params["gammas"][k], biases[k])
        h, derivative = activate(z if saved else z + biases[k], activation)
        if batchnorm == "after":
            h, saved = batchnorm_forward(h, params["gammas"][k], params["betas"][k])
        factors = dropout_factors(h.shape, dropout, first_state(first_state(seed, k), step))
        inputs.append(h * factors)
        hidden.append(_Hidden(derivative, factors, saved))

    z = multiply(inputs[-1], weights[-1], precision) + biases[-1]
    row_losses, dz = losses(z, targets, loss)
    row_weights = np.ones(len(x)) if sample_weight is None else sample_weight.astype(np.float64)
    batch_weight = row_weights.sum()
    penalty = l2 / 2 * sum((W.astype(np.float64) ** 2).sum() for W in weights)
    cost = (row_weights @ row_losses + penalty) / batch_weight
    dz *= row_weights[:, None] / batch_weight

    grads = {name: [np.empty(0)] * len(group) for name, group in params.items()}
    grads["biases"][-1] = dz.sum(axis=0)
    for k in reversed(range(len(weights))):
        grads["weights"][k] = multiply(inputs[k].T, dz, precision) + l2 / batch_weight * weights[k]
        if k:
            dh = multiply(dz, weights[k].T, precision)
            dz = _hidden_backward(dh, hidden[k - 1], batchnorm, grads, k - 1)
    update(grads)

    for k, (*_, saved) in enumerate(hidden):
        if saved:
            mean, var = statistics["means"][k], statistics["variances"][k]
            mean[...] = 0.9 * mean + 0.1 * saved.mean
            var[...] = 0.9 * var + 0.1 * saved.var * len(x) / (len(x) - 1)
    return float(cost)


def _hidden_backward(
    dh: Array, layer: _Hidden, batchnorm: str | None, grads: Arrays, k: int
) -> Array:
    """Stores the gradients of layer k's vectors, and returns that of its product."""
    dh = dh * layer.dropout_factors
    if layer.batchnorm and batchnorm == "after":
        dh, grads["gammas"][k], grads["betas"][k] = batchnorm_backward(dh, layer.batchnorm)
    dz: Array = dh * layer.derivative
    if layer.batchnorm and batchnorm == "before":
        dz, grads["gammas"][k], grads["biases"][k] = batchnorm_backward(dz, layer.batchnorm)
    else:
        grads["biases"][k] = dz.sum(axis=0)
    return dz
