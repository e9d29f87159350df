"""Runs a trained network.

X need not have been checked for NaN and infinity, since the kernels notice them as they read it.
`columns` are X's column labels, for that error's message.
"""

import math

from fastdl._core.tables import Labels
from fastdl._core.types import Array
from fastdl.dense._chain import Prediction
from fastdl.dense.finite import check_finite
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.network import Network


def predict_values(network: Network, X: Matrix, columns: Labels = None) -> Array:
    """The probabilities, or for regression the predicted values, with one row per row of X."""
    prediction = Prediction(network, X, values=True)
    _check(prediction, X, columns)
    return network.loss.predictions(prediction.values)


def predict_classes(network: Network, X: Matrix, columns: Labels = None) -> Array:
    """The number of the likeliest class for each row."""
    prediction = Prediction(network, X, classes=True)
    _check(prediction, X, columns)
    return prediction.classes


def evaluate(network: Network, examples: Examples) -> tuple[float, float]:
    """The mean loss, and the share of rows that are wholly right (NaN for regression)."""
    X, targets, sample_weight = examples
    is_softmax = network.loss.kind == "cross_entropy"
    is_binary = network.loss.kind == "binary_cross_entropy"
    prediction = Prediction(network, *examples, values=is_binary, classes=is_softmax)
    _check(prediction, X, None)
    total_weight = float(len(targets) if sample_weight is None else sample_weight.sum(dtype=float))
    loss = float(prediction.losses.sum()) / total_weight
    if is_softmax:
        is_right = prediction.classes == targets
    elif is_binary:
        is_right = ((prediction.values > 0.5) == (targets > 0.5)).all(axis=1)
    else:
        return loss, math.nan
    right = is_right.sum() if sample_weight is None else sample_weight[is_right].sum(dtype=float)
    return loss, float(right) / total_weight


def _check(prediction: Prediction, X: Matrix, columns: Labels) -> None:
    if prediction.has_suspect_input:
        check_finite(X, "X", columns)
    if prediction.first_overflow is not None:
        raise FloatingPointError(f"the output for row {prediction.first_overflow} overflows")
