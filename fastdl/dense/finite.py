"""Finds the first NaN or infinity in a user's data."""

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.tables import Labels, describe_column
from fastdl._core.types import Array
from fastdl.dense.inputs import Matrix
from fastdl.optim._elementwise import sum_of_squares

# Large arrays are read in pieces of this many values, so that any temporary stays small.
PIECE_VALUES = 1 << 20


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
    piece_rows = max(1, PIECE_VALUES * len(values) // values.size)
    for first in range(0, len(values), piece_rows):
        piece = values[first : first + piece_rows]
        if sum_of_squares([piece]) < np.inf:  # A quick test, which huge finite values also fail.
            continue
        for row, *rest in np.argwhere(~np.isfinite(piece))[:1].tolist():
            return first + row, *rest
    return None
