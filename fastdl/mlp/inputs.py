"""Checks the numbers that a user passes: X, sample weights and regression targets."""

from typing import Any

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.tables import Labels, describe_column
from fastdl._core.types import Array
from fastdl.data._gather import is_sparse
from fastdl.dense.inputs import Matrix, Moments
from fastdl.norm.standardizer import Standardizer
from fastdl.optim._elementwise import sum_of_squares

# Large arrays are read in pieces of this many values, so that any temporary stays small.
_PIECE_VALUES = 1 << 20


def read_matrix(X: Any, name: str, columns: Labels) -> Matrix:
    """X as an array or a CSR matrix of finite numbers. Errors use the labels in `columns`."""
    matrix: Matrix = X.tocsr() if is_sparse(X) else real_array(X, name)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(
            f"{name} must have one row per example and one column per feature, not shape "
            f"{matrix.shape}; use X.reshape(len(X), -1), or X[None] for a single example"
        )
    check_finite(matrix, name, columns)
    return matrix


def read_sample_weight(sample_weight: object, rows: int, dtype: np.dtype[Any]) -> Array | None:
    if sample_weight is None:
        return None
    weights = real_array(sample_weight, "sample_weight").astype(dtype)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows")
    check_finite(weights, "sample_weight")
    if weights.min(initial=0) < 0 or not weights.any():
        raise ValueError("sample_weight must have no weight below zero, and not be all zero")
    return weights


def check_finite(matrix: Matrix, name: str, columns: Labels = None) -> None:
    """Raises an error that locates the first NaN or infinity in a vector or a matrix."""
    is_dense = isinstance(matrix, np.ndarray)
    values = matrix if is_dense else real_array(matrix.data, name)
    index = _first_non_finite(values)
    if index is None:
        return
    value = "NaN" if np.isnan(values[index]) else values[index]
    if not is_dense:
        row = int(np.searchsorted(matrix.indptr, index[0], "right")) - 1
        index = row, matrix.indices[index[0]]
    column = f", {describe_column(columns, index[1])}" if len(index) == 2 else ""
    raise ValueError(f"{name} holds {value} at row {index[0]}{column}")


def _first_non_finite(values: Array) -> tuple[int, ...] | None:
    if values.dtype.kind != "f" or not values.size:
        return None
    piece_rows = max(1, _PIECE_VALUES * len(values) // values.size)
    for first in range(0, len(values), piece_rows):
        piece = values[first : first + piece_rows]
        if sum_of_squares([piece]) < np.inf:  # A quick test, which huge finite values also fail.
            continue
        for row, *rest in np.argwhere(~np.isfinite(piece))[:1].tolist():
            return first + row, *rest
    return None


def column_moments(matrix: Array, sample_weight: Array | None) -> Moments:
    """Each column's mean and variance over the rows whose weight is not 0.

    A constant column gets a variance of 1.
    """
    scaler = Standardizer()
    if sample_weight is None or sample_weight.all():
        scaler.fit(matrix)
    else:
        piece_rows = max(1, _PIECE_VALUES // matrix.shape[1])
        for first in range(0, len(matrix), piece_rows):
            piece = slice(first, first + piece_rows)
            scaler.partial_fit(matrix[piece][sample_weight[piece] > 0])
    return Moments(scaler.mean, scaler.effective_var)
