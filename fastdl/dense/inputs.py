"""The data that a network runs on, and how its rows get to the network's dtype and scale."""

from typing import Any, NamedTuple

import numpy as np

from fastdl._core.outputs import empty
from fastdl._core.types import Array
from fastdl.norm import _batchnorm as batchnorm

# A two-dimensional array, or a SciPy CSR matrix.
Matrix = Any


class Moments(NamedTuple):
    """The mean and the variance of each column, in float64."""

    mean: Array
    var: Array


class Examples(NamedTuple):
    """A data set that has been checked and encoded. Nothing below this point checks it again."""

    X: Matrix  # In the user's dtype and units: it is converted a batch at a time.
    targets: Array  # int64 class numbers, or a matrix in the network's dtype.
    sample_weight: Array | None


class InputBuffer:
    """Fill `raw` with rows of X and call `convert`. Then `values` holds the network's input."""

    def __init__(self, X: Array, rows: int, dtype: np.dtype[Any], moments: Moments | None) -> None:
        width = X.shape[1]
        self._moments = moments
        self.values = empty(rows, width, dtype)
        self.raw = self.values if X.dtype == dtype else empty(rows, width, X.dtype)
        # Standardize before narrowing, or else a large mean would use up all of the digits.
        if moments is None or np.can_cast(X.dtype, dtype):
            self._standardized = self.values
        elif X.dtype == np.float64:
            self._standardized = self.raw
        else:
            self._standardized = empty(rows, width, np.dtype(np.float64))

    def convert(self) -> None:
        standardized = self._standardized
        if standardized is not self.raw:
            np.copyto(standardized, self.raw)
        if self._moments:
            batchnorm.inference(standardized, None, None, *self._moments, eps=0.0, out=standardized)
        if standardized is not self.values:
            np.copyto(self.values, standardized)
