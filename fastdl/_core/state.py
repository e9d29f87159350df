"""What every `load_state_dict` checks before it changes anything."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fastdl._core.arrays import check_shape, real_array
from fastdl._core.types import Array


def check_keys(state: object, keys: Iterable[str], name: str = "state") -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"{name} must be a dict from state_dict(), not {type(state).__name__}")
    expected = set(keys)
    if missing := sorted(expected - set(state)):
        raise ValueError(f"{name} lacks the keys {missing}; is it of another kind of object?")
    if extra := [key for key in state if key not in expected]:
        raise ValueError(f"{name} has the unexpected keys {extra}")


def copy_for(target: Array, value: object, name: str) -> Array:
    """A copy of `value` that can be assigned to `target` without fail or loss."""
    array = real_array(value, name)
    check_shape(array, name, target, "the array that it would replace")
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(target.dtype)
    except FloatingPointError:
        raise ValueError(f"{name} holds values too large for {target.dtype}") from None


def copy_into(targets: Sequence[Array], values: Iterable[object], names: Iterable[str]) -> None:
    """Assigns each value to its target, or raises with none assigned."""
    copies = list(map(copy_for, targets, values, names))
    for target, array in zip(targets, copies, strict=True):
        target[...] = array
