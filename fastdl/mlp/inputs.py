"""Checks the numbers that a user passes: X, sample weights and regression targets."""

from typing import Any

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.types import Array
from fastdl.data._gather import is_sparse
from fastdl.dense.finite import PIECE_VALUES, check_finite
from fastdl.dense.inputs import Matrix, Moments
from fastdl.norm.standardizer import Standardizer

# With fewer rows, merging a piece's moments would take longer than finding them.
_MIN_PIECE_ROWS = 64


def read_matrix(X: Any, name: str) -> Matrix:
    """X as an array or a CSR matrix of real numbers, which need not be finite."""
    matrix: Matrix = _read_sparse(X, name) if is_sparse(X) else real_array(X, name)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(
            f"{name} must have one row per example and one column per feature, not shape "
            f"{matrix.shape}; use X.reshape(len(X), -1), or X[None] for a single example"
        )
    return matrix


def _read_sparse(X: Any, name: str) -> Matrix:
    """SciPy builds a matrix from any indices without checking them, and the kernels trust them."""
    matrix = X.tocsr()
    real_array(matrix.data, name)  # Refuses complex numbers.
    starts, columns = matrix.indptr, matrix.indices
    has_valid_rows = (
        len(starts) == matrix.shape[0] + 1
        and (np.diff(starts, prepend=0) >= 0).all()
        and starts[-1] <= min(len(columns), len(matrix.data))
    )
    has_valid_columns = columns.min(initial=0) >= 0 and columns.max(initial=0) < matrix.shape[-1]
    if matrix.ndim == 2 and not (has_valid_rows and has_valid_columns):
        raise ValueError(f"{name} is a sparse matrix whose indices do not fit its shape")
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


def column_moments(matrix: Array, sample_weight: Array | None) -> Moments:
    """Each column's mean and variance over the rows whose weight is not 0.

    A constant column gets a variance of 1.
    """
    scaler = Standardizer()
    piece_rows = max(_MIN_PIECE_ROWS, PIECE_VALUES // matrix.shape[1])
    for first in range(0, len(matrix), piece_rows):
        rows = slice(first, first + piece_rows)
        piece = matrix[rows] if sample_weight is None else matrix[rows][sample_weight[rows] > 0]
        # In C order the sums round the same way on every instruction set.
        scaler.partial_fit(np.ascontiguousarray(piece))
    return Moments(scaler.mean, scaler.effective_var)
