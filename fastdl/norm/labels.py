"""The labels of a table's features, which an object that is fitted on tables remembers."""

from collections.abc import Mapping
from typing import Any

from fastdl._core.tables import Labels, column_labels, storable_labels
from fastdl._core.types import State

_KEY = "feature_labels"


def feature_labels(data: Any, axis: int) -> Labels:
    """A table's column labels, or its index if the features lie along axis 0."""
    if axis in (1, -1):
        return column_labels(data)
    is_pandas_frame = hasattr(type(data), "columns") and hasattr(type(data), "index")
    return storable_labels(data.index) if is_pandas_frame else None


def labels_to_state(labels: Labels) -> State:
    """The entry for a `state_dict`, which has none unless there are labels."""
    return {} if labels is None else {_KEY: list(labels)}


def label_keys_in(state: object) -> list[str]:
    return [_KEY] if isinstance(state, Mapping) and _KEY in state else []


def labels_from_state(state: Mapping[str, Any], num_features: int) -> Labels:
    if _KEY not in state:
        return None
    if not isinstance(state[_KEY], list | tuple) or len(state[_KEY]) != num_features:
        raise ValueError(f"state[{_KEY!r}] must be a list of {num_features} labels")
    return storable_labels(state[_KEY])
