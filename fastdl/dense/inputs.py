"""The data that a network runs on."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastdl._core.types import Array

# A two-dimensional array, or a SciPy CSR matrix.
Matrix = Any


class Moments:
    """The mean and the variance of each column, in float64."""

    def __init__(self, mean: Array, var: Array) -> None:
        self.mean = np.ascontiguousarray(mean, np.float64)
        self.var = np.ascontiguousarray(var, np.float64)

    @functools.cached_property
    def inverse_deviation(self) -> Array:
        return 1 / np.sqrt(self.var)


class Examples(NamedTuple):
    """A data set that has been checked and encoded."""

    X: Matrix  # In the user's dtype and units: it is converted a batch at a time.
    targets: Array  # int64 class numbers, or a matrix in the network's dtype.
    sample_weight: Array | None
