"""Checks a user's data against what an `MLP` has learned."""

from typing import Any

import numpy as np

from fastdl._core.types import Array
from fastdl.mlp import targets
from fastdl.mlp.inputs import Examples, Matrix, Scaling, checked_matrix, checked_weights
from fastdl.mlp.learned import Learned
from fastdl.norm.standardizer import Standardizer

_COPIED_VALUES = 1 << 20


def _check_standardizable(X: Matrix) -> None:
    if not isinstance(X, np.ndarray):
        raise ValueError("standardizing would fill a sparse X; use standardize=False")


def scaling_of(X: Matrix, sample_weight: Array | None) -> Scaling:
    """The statistics of the rows that count, which are copied a few at a time if not all do."""
    _check_standardizable(X)
    scaler, step = Standardizer(), max(1, _COPIED_VALUES // X.shape[1])
    if sample_weight is None or sample_weight.all():
        scaler.fit(X)
    else:
        for first in range(0, len(X), step):
            scaler.partial_fit(X[first : first + step][sample_weight[first : first + step] > 0])
    return scaler.mean, scaler.effective_var


def matrix_for(learned: Learned, X: Any, name: str = "X") -> Matrix:
    matrix = checked_matrix(X, name, learned.widths[0], learned.columns)
    if learned.scaling:
        _check_standardizable(matrix)
    return matrix


def examples_for(learned: Learned, X: Matrix, y: Any, weights: Array | None) -> Examples:
    """X and the weights are already checked."""
    loss, rows, outputs = learned.network.loss, X.shape[0], learned.widths[-1]
    given = targets.target_array(y, loss)
    if given.shape[:1] != (rows,) or not rows:
        raise ValueError(f"X has {rows} rows, and y has shape {given.shape}")
    if learned.classes is not None:
        return Examples(X, targets.encode_labels(given, learned.classes), weights)
    values = targets.encode_values(given, loss, learned.dtype)
    if values.shape[1] != outputs:
        raise ValueError(f"y has {values.shape[1]} columns, not {outputs}")
    return Examples(X, values, weights)


def held_out(learned: Learned, name: str, X: Any, y: Any, weights: Any = None) -> Examples:
    X = matrix_for(learned, X, name)
    return examples_for(learned, X, y, checked_weights(weights, X.shape[0], learned.dtype))
