"""Puts a loaded state into the arrays and objects that a program already has."""

import copy
import operator
from functools import partial
from typing import Any

import numpy as np

from fastdl._core.arrays import any_array, check_shape
from fastdl._core.state import Change, apply_changes, copy_for
from fastdl._core.types import Array

_MAX_DEPTH = 200


def restore_into(into: Any, saved: Any) -> None:
    """Restores everything in `into`, or raises with nothing changed."""
    if _is_plain_data(into):
        raise TypeError("into holds no array, and no object with a load_state_dict method")
    plan = _Plan()
    plan.add(into, saved, "into")
    plan.carry_out()


class _Plan:
    """The changes to make, all checked before the first is made."""

    def __init__(self) -> None:
        self._changes: list[Change] = []
        # Objects that cannot check a state without loading it, each with its saved state.
        self._unchecked: list[tuple[Any, Any]] = []
        self._values_by_target: dict[int, Array] = {}

    def add(self, target: Any, saved: Any, name: str) -> None:
        if hasattr(type(target), "load_state_dict"):
            if _can_plan_load(type(target)):
                self._changes += target._plan_load(saved)
            else:
                self._unchecked.append((target, saved))
        elif isinstance(target, dict | list | tuple):
            for key in _matching_keys(target, saved, name):
                if _is_plain_data(target[key]):
                    self._add_plain_data(target, key, saved[key], f"{name}[{key!r}]")
                else:
                    self.add(target[key], saved[key], f"{name}[{key!r}]")
        else:
            self._add_array(target, saved, name)

    def _add_array(self, target: Any, saved: Any, name: str) -> None:
        if not isinstance(target, np.ndarray):
            raise TypeError(f"{name} must be a NumPy array, not {type(target).__name__}")
        if not target.flags.writeable:
            raise ValueError(f"{name} is read-only; make a writable one with .copy() and keep it")
        if not isinstance(saved, np.ndarray | np.generic):
            raise TypeError(f"{name} is an array, but the file has a {type(saved).__name__} there")
        values = np.asarray(saved)
        check_shape(target, name, values, "the saved array")
        values = _converted(values, target, name)
        earlier = self._values_by_target.setdefault(id(target), values)
        if earlier is not values and earlier.tobytes() != values.tobytes():
            raise ValueError(f"{name} is in `into` twice, and the file has two different values")
        self._changes.append(partial(operator.setitem, any_array(target, name), ..., values))

    def _add_plain_data(self, container: Any, key: Any, saved: Any, name: str) -> None:
        old = container[key]
        if isinstance(old, list) and isinstance(saved, list):
            self._changes.append(partial(operator.setitem, old, slice(None), saved))
        elif isinstance(old, dict) and isinstance(saved, dict):
            self._changes += [old.clear, partial(old.update, saved)]
        elif old is not None and not _is_plain_data(saved):
            raise TypeError(f"{name} is a {type(old).__name__}, but the file has arrays there")
        elif not isinstance(container, tuple):
            self._changes.append(partial(operator.setitem, container, key, saved))

    def carry_out(self) -> None:
        to_undo = []
        try:
            for target, saved in self._unchecked:
                to_undo.append((target, copy.deepcopy(target.state_dict())))
                target.load_state_dict(saved)
            apply_changes([*self._changes, to_undo.clear])
        finally:
            for target, before in reversed(to_undo):
                target.load_state_dict(before)


def _can_plan_load(cls: type) -> bool:
    """False for other libraries' classes, and for a subclass with its own `load_state_dict`."""
    definer = next(base for base in cls.__mro__ if "load_state_dict" in vars(base))
    return "_plan_load" in vars(definer)


def _leaves(value: Any, depth: int = 0) -> list[Any]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"containers nest over {_MAX_DEPTH} deep; does one hold itself?")
    if not isinstance(value, dict | list | tuple):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item, depth + 1)]


def _is_plain_data(value: Any) -> bool:
    plain_types = str | int | float | complex | np.generic | None
    return all(isinstance(leaf, plain_types) for leaf in _leaves(value))


def _holds_only_arrays(value: Any) -> bool:
    leaves = _leaves(value)
    return bool(leaves) and all(isinstance(leaf, np.ndarray) for leaf in leaves)


def _matching_keys(target: Any, saved: Any, name: str) -> list[Any]:
    """The keys or indices of a container, once it is known that `saved` has them all."""
    if not isinstance(saved, dict if isinstance(target, dict) else list | tuple):
        raise TypeError(
            f"{name} is a {type(target).__name__}, but the file has a {type(saved).__name__} there"
        )
    if not isinstance(target, dict):
        if len(saved) != len(target):
            raise ValueError(f"{name} has {len(target)} items, but the file has {len(saved)}")
        return list(range(len(target)))
    if missing := [key for key in target if key not in saved]:
        raise ValueError(f"{name} has the keys {missing}, but the file has only {list(saved)}")
    # Saved arrays that the target has no key for are most likely the weights of a larger model.
    if unused := [key for key in saved if key not in target and _holds_only_arrays(saved[key])]:
        raise ValueError(
            f"{name} lacks the keys {unused}, under which the file has arrays; "
            "add those keys with the value None to load them as new arrays"
        )
    return list(target)


def _converted(values: Array, target: Array, name: str) -> Array:
    """The values in the target's dtype. Floats may be rounded; nothing else may change."""
    if values.dtype == target.dtype:
        return values
    if np.issubdtype(target.dtype, np.floating) and np.issubdtype(values.dtype, np.floating):
        return copy_for(target, values, f"the saved array for {name}")
    becomes_text = target.dtype.kind in "SUT" and values.dtype.kind != target.dtype.kind
    if np.can_cast(values.dtype, target.dtype) and not becomes_text:
        converted = values.astype(target.dtype)
        if converted.astype(values.dtype).tobytes() == values.tobytes():
            return converted
    raise TypeError(f"{name} is {target.dtype}, which cannot hold the saved {values.dtype} values")
