"""Checks a user's y, and turns it into what the loss takes."""

import numbers
from typing import Any

import numpy as np

from fastdl._core.arrays import any_array, real_array
from fastdl._core.tables import Labels
from fastdl._core.types import Array
from fastdl.dense.finite import check_finite
from fastdl.dense.loss import Loss

# Up to _FEW_CLASSES distinct numbers are always taken as labels. Whole numbers that repeat often
# are taken as labels up to _MANY_CLASSES, and beyond that if they look like class numbers.
_FEW_CLASSES = 20
_MANY_CLASSES = 100


def read_labels(y: object, name: str = "y") -> Array:
    """A vector with one label per row, and none missing."""
    labels = any_array(y, name)
    if isinstance(y, list | tuple) and labels.dtype.kind == "U":  # NumPy turns NaN into "nan".
        originals = np.array(y, object)
        if not all(isinstance(label, str) for label in originals.flat):
            labels = originals
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(
            f"{name} must have one label per row, not shape {labels.shape}; for one-hot rows pass "
            'y.argmax(axis=1), and for several labels per row use loss="binary_cross_entropy"'
        )
    if labels.dtype.hasobject:
        missing = [row for row, label in enumerate(labels) if _is_missing(label)]
    else:
        missing = np.flatnonzero(labels != labels).tolist()
    if missing:
        raise ValueError(f"{name} holds {labels[missing[0]]} at row {missing[0]}")
    return labels


def _is_missing(label: object) -> bool:
    """None, or anything that does not equal itself, such as NaN, NaT and pandas' NA."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def find_classes(labels: Array, *, declared: bool) -> Array:
    """The distinct labels in order. `declared` means that the user listed them as classes."""
    try:
        classes, counts = np.unique(labels, return_counts=True)
    except TypeError as error:
        raise TypeError(f"labels must be of one kind, and none missing: {error}") from None
    if len(classes) < 2:
        raise ValueError("y has fewer than 2 classes; name them all with fit(..., classes=...)")
    if not declared and _look_like_measurements(classes, counts):
        raise ValueError(
            f"y has {len(classes)} different numbers in {len(labels)} rows, so they look like "
            'measurements and not labels. For regression use MLP(loss="mse"), which is short for '
            '"squared_error". If they are labels, list them with fit(..., classes=np.unique(y)).'
        )
    return classes


def _look_like_measurements(classes: Array, counts: Array) -> bool:
    if len(classes) <= _FEW_CLASSES or classes.dtype.kind not in "iufO":
        return False
    if not all(isinstance(label, numbers.Number) for label in classes[[0, -1]]):
        return False
    has_fractions = (classes.astype(float) % 1).any()
    if has_fractions or len(classes) > counts.sum() / 2:
        return True
    # Class numbers start near 0 and leave few gaps. Measurements have tails of values seen once.
    like_class_numbers = classes[0] >= 0 and classes[-1] <= 1.5 * len(classes)
    has_tails = np.count_nonzero(counts == 1) >= len(classes) / 20
    return bool(len(classes) > _MANY_CLASSES and has_tails and not like_class_numbers)


def encode_labels(labels: Array, classes: Array) -> Array:
    """Each label's position in `classes`."""
    if _are_class_numbers(labels, classes):  # Sorting would take as long as a small epoch's steps.
        return labels.astype(np.int64)
    present, inverse = np.unique(labels, return_inverse=True)
    positions = {label: position for position, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in positions]:
        raise ValueError(
            f"y has the label {unknown[0]!r}, which the first fit did not see; "
            "name all labels there with classes=..."
        )
    encoded: Array = np.array([positions[label] for label in present.tolist()], np.int64)[inverse]
    return encoded


def _are_class_numbers(labels: Array, classes: Array) -> bool:
    """Whether the classes are 0, 1, 2 and so on, and each label is one of them."""
    if labels.dtype.kind not in "iu" or classes.dtype.kind not in "iu":
        return False
    are_numbered = np.array_equal(classes, np.arange(len(classes)))
    return bool(are_numbered and labels.min() >= 0 and labels.max() < len(classes))


def read_values(y: object, loss: str, columns: Labels = None) -> Array:
    """A vector or a matrix of finite numbers that the loss accepts."""
    values = real_array(y, "y")
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise ValueError(
            f"y must have one value or one row of values per example, not {values.shape}"
        )
    check_finite(values, "y", columns)
    if loss != "squared_error" and (values < 0).any():
        raise ValueError(f"the loss {loss!r} needs y of 0 or more")
    if loss == "binary_cross_entropy" and (values > 1).any():
        raise ValueError(f"the loss {loss!r} needs y from 0 to 1")
    return values


def as_columns(values: Array) -> Array:
    return values[:, None] if values.ndim == 1 else values


def encode_values(values: Array, loss: Loss, dtype: np.dtype[Any]) -> Array:
    """The result of `read_values` as a C-ordered matrix, on the loss's scale."""
    try:
        with np.errstate(over="raise"):
            return np.array(loss.standardize(as_columns(values)), dtype, order="C")
    except FloatingPointError:
        raise ValueError(f"y holds values too large for {dtype}") from None
