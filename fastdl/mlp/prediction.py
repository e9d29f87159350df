"""Runs a trained network, a bounded number of rows at a time."""

import contextlib
from collections.abc import Iterator

import numpy as np

from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.dense import _activations as dense
from fastdl.dense._product import multiply
from fastdl.dense.blas import Cuts, own_threads
from fastdl.dense.network import EPS, Dense, Network, Normalization
from fastdl.mlp.inputs import Examples, Matrix, Scaling, loader
from fastdl.norm import _batchnorm as batchnorm
from fastdl.norm.folding import fold_arrays
from fastdl.optim._elementwise import sum_of_squares

# Enough rows to repay a BLAS for packing the weights, unless the layers are very wide.
_ROWS, _VALUES = 2048, 1 << 22
# Folding copies the weights, and taking over the threads has a fixed cost: both need many rows.
_MANY_ROWS = 512


def folded(network: Network) -> Network:
    """The same function without BatchNorm, in new arrays."""
    weights, biases = list(network.params["weights"]), list(network.params["biases"])
    for layer in network.layers():
        if not isinstance(layer, Normalization):
            continue
        # Before the activation it scales the last product's outputs; after it, the next's inputs.
        before = network.batchnorm == "before"
        depth, arrays = layer.depth + (not before), _normalization(network, layer)
        scaled, shift = fold_arrays(weights[depth], None, int(before), *arrays, EPS)
        biases[depth] = shift if before else biases[depth] + shift @ weights[depth]
        weights[depth] = scaled
    return network._replace(params={"weights": weights, "biases": biases}, batchnorm=None)


def outputs(network: Network, X: Matrix, scaling: Scaling) -> Iterator[tuple[slice, Array]]:
    """Yields slices of the rows, each with the last layer's linear output for them."""
    widest = max(max(W.shape) for W in network.params["weights"])
    step, many = max(1, min(_ROWS, _VALUES // widest)), X.shape[0] >= _MANY_ROWS
    with own_threads() if many else contextlib.nullcontext(Cuts()) as cuts:
        network = folded(network) if many and network.batchnorm else network
        for first in range(0, X.shape[0], step):
            rows = slice(first, first + step)
            z = _forward(network, X[rows], scaling, cuts)
            if (
                not sum_of_squares([z]) < np.inf
                and not (finite := np.isfinite(z).all(axis=1)).all()
            ):
                raise FloatingPointError(f"the output for row {first + finite.argmin()} overflows")
            yield rows, z


def to_mean(loss: str, z: Array) -> Array:
    """Turns linear outputs into probabilities or predicted values, in place."""
    if loss == "cross_entropy":
        dense.softmax(z)
    elif loss == "binary_cross_entropy":
        dense.activate(z, None, "sigmoid")
    elif loss == "poisson":
        np.exp(z, out=z)
    return z


def means(network: Network, X: Matrix, scaling: Scaling) -> Array:
    last = network.params["weights"][-1]
    result = empty(X.shape[0], last.shape[1], last.dtype)
    for rows, z in outputs(network, X, scaling):
        result[rows] = to_mean(network.loss, z)
    return result


def likeliest(network: Network, X: Matrix, scaling: Scaling) -> Array:
    codes = np.empty(X.shape[0], np.intp)
    for rows, z in outputs(network, X, scaling):
        z.argmax(axis=1, out=codes[rows])
    return codes


def evaluate(network: Network, examples: Examples, scaling: Scaling) -> tuple[float, float]:
    """The mean loss, and the share of rows that are wholly right (NaN for regression)."""
    X, targets, weights = examples
    total = float(len(targets) if weights is None else weights.sum(dtype=float))
    loss, right = 0.0, 0.0
    for rows, z in outputs(network, X, scaling):
        own_weights = None if weights is None else weights[rows]
        if network.loss == "cross_entropy":
            hits = z.argmax(axis=1) == targets[rows]
        elif network.loss == "binary_cross_entropy":
            hits = ((z > 0) == (targets[rows] > 0.5)).all(axis=1)
        else:
            hits = np.full(len(z), np.nan)
        right += float(hits.sum() if own_weights is None else hits @ own_weights.astype(float))
        loss += dense.loss_and_gradient(z, targets[rows], own_weights, network.loss, 1 / total)
    return loss, right / total


def _normalization(network: Network, layer: Normalization) -> tuple[Array, Array, Array, Array]:
    params, statistics, depth = network.params, network.statistics, layer.depth
    gamma, beta = params["gammas"][depth], params[layer.shifts][depth]
    return gamma, beta, statistics["means"][depth], statistics["variances"][depth]


def _forward(network: Network, x: Matrix, scaling: Scaling, cuts: Cuts) -> Array:
    weights = network.params["weights"]
    dtype = weights[0].dtype
    if isinstance(x, np.ndarray) and (
        scaling or x.dtype != dtype or not x.flags.forc or not x.flags.aligned
    ):
        raw, inputs, convert = loader(x, len(x), dtype, scaling)
        raw[...] = x
        convert()
        x = inputs
    for layer in network.layers():
        if isinstance(layer, Dense):
            z = empty(x.shape[0], weights[layer.depth].shape[1], dtype)
            if isinstance(x, np.ndarray):
                multiply(x, weights[layer.depth], z, *cuts)
            else:
                z[...] = x @ weights[layer.depth]
            x = z
        elif isinstance(layer, Normalization):
            batchnorm.inference(x, *_normalization(network, layer), 1, EPS, layer.relu, x)
        elif layer.biased or layer.kind != "identity":
            bias = network.params["biases"][layer.depth] if layer.biased else None
            dense.activate(x, bias, layer.kind)
    result: Array = x
    return result
