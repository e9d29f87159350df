"""How a `load_state_dict` checks a state, and then loads all of it at once."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from fastdl._core.arrays import check_shape, real_array
from fastdl._core.types import Array

# One assignment that has been checked and cannot fail. It must run no Python code, so it is a
# built-in or compiled function, or a `functools.partial` of one.
Change: TypeAlias = Callable[[], object]


def apply_changes(changes: Sequence[Change]) -> None:
    """Makes all the changes, with no signal handler running between two of them.

    Python runs handlers only between bytecodes, and `map` loops without any.
    """
    list(map(operator.methodcaller("__call__"), changes))


def check_keys(state: object, keys: Iterable[str], name: str = "state") -> None:
    """Raises unless `state` is a mapping with exactly these keys."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{name} must be a dict from state_dict(), not {type(state).__name__}")
    expected = set(keys)
    if missing := sorted(expected - set(state)):
        raise ValueError(f"{name} lacks the keys {missing}; is it from another kind of object?")
    if extra := [key for key in state if key not in expected]:
        raise ValueError(f"{name} has the unexpected keys {extra}")


def copy_for(target: Array, value: object, name: str) -> Array:
    """A copy of `value` with the shape and dtype of `target`, so that assigning it cannot fail."""
    array = real_array(value, name)
    check_shape(array, name, target, "the array that it would replace")
    try:
        with np.errstate(all="ignore", over="raise"):
            return array.astype(target.dtype)
    except FloatingPointError:
        raise ValueError(f"{name} holds values too large for {target.dtype}") from None


def plan_copies(
    targets: Sequence[Array], values: Iterable[object], names: Iterable[str]
) -> list[Change]:
    """Checks each value against its target, and returns the changes that would copy them in."""
    changes: list[Change] = []
    for target, value, name in zip(targets, values, names, strict=True):
        if not target.flags.writeable:
            raise ValueError(f"{name} cannot be copied in, because its target is read-only")
        changes.append(partial(operator.setitem, target, ..., copy_for(target, value, name)))
    return changes


def copy_into(targets: Sequence[Array], values: Iterable[object], names: Iterable[str]) -> None:
    """Assigns each value to its target, or raises with none assigned."""
    apply_changes(plan_copies(targets, values, names))
