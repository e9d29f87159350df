"""Takes a user's data to the `Examples` that a network trains on, in two steps.

`read_dataset` checks what can be checked without a model. `Schema.encode` then checks the data
against the first fit, and encodes the targets.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np

from fastdl._core.tables import Labels, check_same_labels, column_labels
from fastdl._core.types import Array
from fastdl.dense.finite import check_finite
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.network import Network
from fastdl.mlp import targets
from fastdl.mlp.inputs import read_matrix, read_sample_weight

# A checksum reads about this many values of X, so that stopping a fit stays quick on any data.
_CHECKSUM_VALUES = 1 << 20


class Features(NamedTuple):
    X: Matrix
    columns: Labels
    name: str  # What error messages call it.


class Dataset(NamedTuple):
    features: Features
    y: Array  # Labels for cross-entropy, and otherwise a vector or a matrix of numbers.
    y_columns: Labels
    sample_weight: Array | None


def read_features(X: Any, name: str = "X") -> Features:
    """X in a form that the kernels read. Prediction checks its values as it reads them."""
    columns = column_labels(X)
    return Features(read_matrix(X, name), columns, name)


def read_dataset(
    X: Any, y: Any, sample_weight: Any = None, *, loss: str, dtype: np.dtype[Any], name: str = "X"
) -> Dataset:
    features = read_features(X, name)
    check_finite(features.X, name, features.columns)
    rows = features.X.shape[0]
    if loss == "cross_entropy":
        y_columns, y = None, targets.read_labels(y)
    else:
        y_columns = column_labels(y)
        y = targets.read_values(y, loss, y_columns)
    if len(y) != rows or not rows:
        raise ValueError(f"{name} has {rows} rows, and y has shape {y.shape}")
    return Dataset(features, y, y_columns, read_sample_weight(sample_weight, rows, dtype))


def check_can_standardize(X: Matrix) -> None:
    if not isinstance(X, np.ndarray):
        raise ValueError("standardizing would make a sparse X dense; use standardize=False")


class Schema(NamedTuple):
    """The form of the first fit's data, which later data must have too."""

    columns: Labels
    target_columns: Labels
    flat_targets: bool  # Whether y was a vector, so that predictions should be one too.
    classes: Array | None  # Only for cross-entropy.

    def check_features(self, features: Features, network: Network) -> Matrix:
        X, columns, name = features
        width = network.widths[0]
        if X.shape[1] != width:
            raise ValueError(f"{name} has {X.shape[1]} columns, but the network takes {width}")
        check_same_labels(columns, self.columns, name)
        if network.input_moments:
            check_can_standardize(X)
        return X

    def encode(self, data: Dataset, network: Network) -> Examples:
        X = self.check_features(data.features, network)
        if self.classes is not None:
            return Examples(X, targets.encode_labels(data.y, self.classes), data.sample_weight)
        given, outputs = targets.as_columns(data.y).shape[1], network.widths[-1]
        if given != outputs:
            raise ValueError(f"y has {given} columns, not {outputs}")
        if outputs > 1:  # A single column cannot be mixed up with another.
            check_same_labels(data.y_columns, self.target_columns, "y")
        values = targets.encode_values(data.y, network.loss, network.dtype)
        return Examples(X, values, data.sample_weight)


def checksum(examples: Examples) -> int:
    """Tells data sets apart, by their targets, their weights and evenly spaced rows of X."""
    X = examples.X
    rows = X[:: max(1, X.size // _CHECKSUM_VALUES)]
    values = rows if isinstance(rows, np.ndarray) else np.concatenate([rows.data, rows.indices])
    result = 0
    for array in (values, examples.targets, examples.sample_weight):
        if array is not None:
            result = zlib.crc32(np.ascontiguousarray(array, np.float64).data, result)
    return result
