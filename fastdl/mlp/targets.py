"""Turns a user's y into what the loss takes."""

from typing import Any

import numpy as np

from fastdl._core.arrays import any_array, real_array
from fastdl._core.types import Array
from fastdl.mlp.inputs import check_finite

# More distinct fractions than this are measurements, not labels.
_MAX_FRACTIONAL_CLASSES = 100
_BOOLS = (bool, np.bool_)


def label_array(y: object, name: str = "y") -> Array:
    labels = any_array(y, name)
    if isinstance(y, list | tuple) and labels.dtype.kind == "U":  # NumPy turns NaN into "nan".
        given = np.array(y, object)
        labels = labels if all(isinstance(label, str) for label in given.flat) else given
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(
            f"{name} must have one label per row, not shape {labels.shape}; for one-hot rows pass "
            'y.argmax(axis=1), and for several labels per row use loss="binary_cross_entropy"'
        )
    if labels.dtype.hasobject:  # Only a label equals itself: not NaN, and not pandas' NA.
        missing = [
            k for k, v in enumerate(labels) if v is None or type(v == v) not in _BOOLS or v != v
        ]
    else:
        missing = np.flatnonzero(labels != labels).tolist()
    if missing:
        raise ValueError(f"{name} holds {labels[missing[0]]} at row {missing[0]}")
    return labels


def classes_of(labels: Array) -> Array:
    try:
        classes = np.unique(labels)
    except TypeError as error:
        raise TypeError(f"labels must be of one kind, and none missing: {error}") from None
    if len(classes) < 2:
        raise ValueError("y has fewer than 2 classes; name them all with fit(..., classes=...)")
    if classes.dtype.kind == "f" and np.count_nonzero(classes % 1) > _MAX_FRACTIONAL_CLASSES:
        raise ValueError('y looks continuous; for regression use loss="squared_error"')
    return classes


def encode_labels(labels: Array, classes: Array) -> Array:
    present, inverse = np.unique(labels, return_inverse=True)
    codes = {label: code for code, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in codes]:
        raise ValueError(
            f"y has the label {unknown[0]!r}, which the first fit did not see; "
            "name all labels there with classes=..."
        )
    encoded: Array = np.array([codes[label] for label in present.tolist()], np.int64)[inverse]
    return encoded


def encode_values(y: Array, loss: str, dtype: np.dtype[Any]) -> Array:
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must have one value or one row of values per example, not {y.shape}")
    with np.errstate(over="ignore"):
        values = np.array(y[:, None] if y.ndim == 1 else y, dtype, order="C")
    check_finite(values, "y")
    if loss != "squared_error" and (values < 0).any():
        raise ValueError(f"the loss {loss!r} needs y of 0 or more")
    if loss == "binary_cross_entropy" and (values > 1).any():
        raise ValueError(f"the loss {loss!r} needs y from 0 to 1")
    return values


def target_array(y: object, loss: str) -> Array:
    return label_array(y) if loss == "cross_entropy" else real_array(y, "y")
