"""Checks a data set, and brings its rows to a network's dtype and scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.data import _gather as gather
from fastdl.norm import _batchnorm as batchnorm
from fastdl.optim._elementwise import sum_of_squares

# An array, or a SciPy CSR matrix.
Matrix = Any
# The mean and the variance to standardize with.
Scaling = tuple[Array, Array] | None

_SCANNED_VALUES = 1 << 20


class Examples(NamedTuple):
    X: Matrix
    targets: Array  # int64 labels, or a matrix in the network's dtype.
    sample_weight: Array | None


def column_names(X: Any) -> list[str] | None:
    names = list(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def checked_matrix(
    X: Any, name: str = "X", width: int | None = None, columns: list[str] | None = None
) -> Matrix:
    matrix: Matrix = X.tocsr() if gather.is_sparse(X) else real_array(X, name)
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise ValueError(
            f"{name} must have one row per example and one column per feature, not shape "
            f"{matrix.shape}; use X.reshape(len(X), -1), or X[None] for a single example"
        )
    if width is not None and matrix.shape[1] != width:
        raise ValueError(f"{name} has {matrix.shape[1]} columns, but the network takes {width}")
    for given, known in zip((columns and column_names(X)) or (), columns or (), strict=False):
        if given != known:
            raise ValueError(f"{name} has the column {given!r} where the first fit had {known!r}")
    check_finite(matrix, name)
    return matrix


def check_finite(matrix: Matrix, name: str) -> None:
    values = matrix if isinstance(matrix, np.ndarray) else real_array(matrix.data, name)
    if values.dtype.kind != "f":
        return
    step = max(1, _SCANNED_VALUES * len(values) // max(values.size, 1))
    for first in range(0, len(values), step):
        piece = values[first : first + step]
        if sum_of_squares([piece]) < np.inf or not len(places := np.argwhere(~np.isfinite(piece))):
            continue
        row, *column = places[0]
        value, row = piece[tuple(places[0])], first + row
        if values is not matrix:
            row, column = np.searchsorted(matrix.indptr, row, "right") - 1, [matrix.indices[row]]
        where = f"row {row}" + "".join(f", column {index}" for index in column)
        raise ValueError(f"{name} holds {'NaN' if np.isnan(value) else value} at {where}")


def checked_weights(sample_weight: object, rows: int, dtype: np.dtype[Any]) -> Array | None:
    if sample_weight is None:
        return None
    weights = real_array(sample_weight, "sample_weight").astype(dtype)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows")
    check_finite(weights, "sample_weight")
    if weights.min(initial=0) < 0 or not weights.any():
        raise ValueError("sample_weight must have no weight below zero, and not be all zero")
    return weights


def loader(
    X: Array, rows: int, dtype: np.dtype[Any], scaling: Scaling
) -> tuple[Array, Array, Callable[[], None]]:
    """A buffer for rows of X, one for the network's input, and the call that fills the second."""
    inputs = empty(rows, X.shape[1], dtype)
    raw = inputs if X.dtype == dtype else empty(rows, X.shape[1], X.dtype)
    # Centring comes before any narrowing, or a large offset would swallow the digits.
    wide = inputs
    if scaling and not np.can_cast(X.dtype, dtype):
        wide = raw if X.dtype == np.float64 else empty(rows, X.shape[1], np.dtype(np.float64))

    def convert() -> None:
        if wide is not raw:
            np.copyto(wide, raw)
        if scaling:
            batchnorm.inference(wide, None, None, *scaling, 1, 0.0, False, wide)
        if inputs is not wide:
            np.copyto(inputs, wide)

    return raw, inputs, convert
