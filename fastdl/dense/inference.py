"""Runs a trained network, a bounded number of rows at a time."""

import contextlib
from collections.abc import Iterator

import numpy as np

from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.dense import _activations as activations
from fastdl.dense._product import multiply
from fastdl.dense.blas import Split, own_threads
from fastdl.dense.inputs import Examples, InputBuffer, Matrix
from fastdl.dense.network import BATCHNORM_EPS, Dense, Network, Normalization
from fastdl.norm import _batchnorm as batchnorm
from fastdl.norm.folding import fold_arrays
from fastdl.optim._elementwise import sum_of_squares

# A piece has this many rows, which repays a BLAS for packing the weights. Very wide layers get
# fewer rows, so that no activation has more than _MAX_VALUES values.
_MAX_ROWS = 2048
_MAX_VALUES = 1 << 22
# Folding BatchNorm and taking over the BLAS's threads have fixed costs, which this many rows repay.
_MANY_ROWS = 512


def predict_values(network: Network, X: Matrix) -> Array:
    """The probabilities, or for regression the predicted values, with one row per row of X."""
    width = network.params["weights"][-1].shape[1]
    values = empty(X.shape[0], width, network.loss.prediction_dtype(network.dtype))
    for rows, z in linear_outputs(network, X):
        values[rows] = network.loss.predict(z)
    return values


def predict_classes(network: Network, X: Matrix) -> Array:
    """The number of the likeliest class for each row."""
    classes = np.empty(X.shape[0], np.intp)
    for rows, z in linear_outputs(network, X):
        z.argmax(axis=1, out=classes[rows])
    return classes


def evaluate(network: Network, examples: Examples) -> tuple[float, float]:
    """The mean loss, and the share of rows that are wholly right (NaN for regression)."""
    X, targets, sample_weight = examples
    total_weight = float(len(targets) if sample_weight is None else sample_weight.sum(dtype=float))
    loss, right = 0.0, 0.0
    for rows, z in linear_outputs(network, X):
        weights = None if sample_weight is None else sample_weight[rows]
        if network.loss.kind == "cross_entropy":
            hits = z.argmax(axis=1) == targets[rows]
        elif network.loss.kind == "binary_cross_entropy":
            hits = ((z > 0) == (targets[rows] > 0.5)).all(axis=1)
        else:
            hits = np.full(len(z), np.nan)
        right += float(hits.sum() if weights is None else hits @ weights.astype(float))
        loss += network.loss.value_and_gradient(z, targets[rows], weights, 1 / total_weight)
    return loss, right / total_weight


def linear_outputs(network: Network, X: Matrix) -> Iterator[tuple[slice, Array]]:
    """Yields slices of the rows, each with the last layer's linear output for those rows."""
    widest = max(max(W.shape) for W in network.params["weights"])
    rows_at_a_time = max(1, min(_MAX_ROWS, _MAX_VALUES // widest))
    many_rows = X.shape[0] >= _MANY_ROWS
    with own_threads() if many_rows else contextlib.nullcontext(Split()) as split:
        if many_rows and network.batchnorm:
            network = without_batchnorm(network)
        for first in range(0, X.shape[0], rows_at_a_time):
            rows = slice(first, first + rows_at_a_time)
            z = _forward(network, X[rows], split)
            _check_finite(z, first)
            yield rows, z


def without_batchnorm(network: Network) -> Network:
    """A network that computes the same function, with BatchNorm folded into new weights."""
    weights, biases = list(network.params["weights"]), list(network.params["biases"])
    for layer in network.layers():
        if not isinstance(layer, Normalization):
            continue
        arrays = network.batchnorm_arrays(layer)
        if network.batchnorm == "before":  # It scales the outputs of its own layer's product.
            depth = layer.depth
            weights[depth], biases[depth] = fold_arrays(
                weights[depth], None, 1, *arrays, BATCHNORM_EPS
            )
        else:  # It scales the inputs of the next layer's product.
            depth = layer.depth + 1
            scaled, shift = fold_arrays(weights[depth], None, 0, *arrays, BATCHNORM_EPS)
            weights[depth], biases[depth] = scaled, biases[depth] + shift @ weights[depth]
    return network._replace(params={"weights": weights, "biases": biases}, batchnorm=None)


def _check_finite(z: Array, first_row: int) -> None:
    if sum_of_squares([z]) < np.inf:  # The quick test, which only huge outputs fail needlessly.
        return
    finite = np.isfinite(z).all(axis=1)
    if not finite.all():
        raise FloatingPointError(f"the output for row {first_row + finite.argmin()} overflows")


def _as_input(network: Network, x: Matrix) -> Matrix:
    if not isinstance(x, np.ndarray):
        return x
    usable = x.dtype == network.dtype and x.flags.forc and x.flags.aligned
    if usable and network.input_moments is None:
        return x
    inputs = InputBuffer(x, len(x), network.dtype, network.input_moments)
    inputs.raw[...] = x
    inputs.convert()
    return inputs.values


def _forward(network: Network, x: Matrix, split: Split) -> Array:
    x, dtype = _as_input(network, x), network.dtype
    for layer in network.layers():
        if isinstance(layer, Dense):
            W = network.params["weights"][layer.depth]
            z = empty(x.shape[0], W.shape[1], dtype)
            if isinstance(x, np.ndarray):
                multiply(x, W, z, *split)
            else:
                z[...] = x @ W
            x = z
        elif isinstance(layer, Normalization):
            arrays = network.batchnorm_arrays(layer)
            batchnorm.inference(x, *arrays, eps=BATCHNORM_EPS, relu=layer.relu, out=x)
        elif layer.has_bias or layer.kind != "identity":
            bias = network.params["biases"][layer.depth] if layer.has_bias else None
            activations.activate(x, bias, layer.kind)
    return z
