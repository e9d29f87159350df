"""The column labels of tables: pandas and Polars DataFrames, and Arrow tables."""

import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

# Column labels in types that `fastdl.save` stores. None stands for data without labels.
Labels: TypeAlias = list[Any] | None


def _own_labels(data: Any) -> Iterable[Any] | None:
    # Look on the class: on an instance, pandas would return a column or an item of that name.
    for attribute in ("column_names", "columns"):
        if hasattr(type(data), attribute):
            labels: Iterable[Any] = getattr(data, attribute)
            return labels
    return None


def column_labels(data: Any) -> Labels:
    """The labels of a table's columns, or None for anything that is not a table."""
    labels = None if type(data) is np.ndarray else _own_labels(data)
    return None if labels is None else storable_labels(labels)


def storable_labels(labels: Iterable[Any]) -> list[Any]:
    return [label if type(label) is str else _storable(label) for label in labels]


def _storable(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(storable_labels(label))
    if isinstance(label, numbers.Integral):
        return int(label)
    if isinstance(label, float | np.floating) and label == label:
        return float(label)
    return str(label)  # A date, say, or NaN, which as a number would not equal itself.


def check_same_labels(given: Labels, fitted: Labels, name: str) -> None:
    """Refuses columns that differ from the fitted ones, in their labels or in their order.

    The caller checks the number of columns.
    """
    if given is None or fitted is None:
        return
    if _numbered_against_named(given, fitted) or _numbered_against_named(fitted, given):
        return
    for label, expected in zip(given, fitted, strict=False):
        if label != expected:
            raise ValueError(
                f"{name} has the column {label!r} where the first fit had {expected!r}; "
                "pass the same columns in the same order"
            )


def _numbered_against_named(first: list[Any], second: list[Any]) -> bool:
    """pandas numbers the columns of a bare array, and such numbers say nothing about names."""
    return first == list(range(len(first))) and all(isinstance(label, str) for label in second)


def describe_column(labels: Labels, index: int) -> str:
    """How a message refers to a column: by its label if it has one, or else by its position."""
    return f"column {index if labels is None else repr(labels[index])}"


def refuse_non_numeric_column(data: Any, name: str, error: type[Exception] = TypeError) -> None:
    """Raises if `data` is a table with a column of anything but real numbers, and names it."""
    labels = _own_labels(data)
    for label in () if labels is None else labels:
        values = np.asarray(data[label])
        if values.dtype.kind in "biuf":
            continue
        for value in values.flat:
            if not isinstance(value, numbers.Real | np.bool_):
                shown = value.item() if isinstance(value, np.str_) else value
                raise error(
                    f"{name} must hold real numbers, but its column {_storable(label)!r} holds "
                    f"{shown!r}; encode that column as numbers, or leave it out"
                )
