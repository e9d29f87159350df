"""Keeps the copy of an optimizer linked to the copy of its model.

Copying can separate a parameter from the array that the model reads in two ways. NumPy copies
two views of the same memory, such as `W` and `W.T`, into unrelated arrays. joblib even copies one
array twice if two containers hold it.

So the pickle of an optimizer records *aliases*: the arrays that are copied along with it and that
share a parameter's memory. Before the copy is first used, it replaces the parameter by a view of
the alias's copy. If that is impossible, it refuses to step.
"""

import weakref
from typing import Any

import numpy as np

from fastdl._core import copiers
from fastdl._core.arrays import axes_in_memory
from fastdl._core.buffers import is_partial_view, memory_owner
from fastdl._core.types import Array, Nested, State
from fastdl.optim._step import Stepper
from fastdl.optim.containers import Path, describe_path, item_at, walk


class BrokenLinkError(RuntimeError):
    """A copied optimizer cannot reach the arrays of the copied model."""


def record_aliases(optimizer: Stepper, attributes: State) -> list[State]:
    """Describes the parameters' aliases in plain data, or raises if a copy could not train.

    Args:
        optimizer: The optimizer that is being pickled or copied.
        attributes: The attributes that a user has added to it, which are copied too.
    """
    may_have_aliases = _has_outside_references(optimizer)  # Before `params` adds references.
    params = {path: item for path, item in walk(optimizer._params) if isinstance(item, np.ndarray)}
    _refuse_partial_views(params)
    if not may_have_aliases:
        return []
    roots, is_joblib = copiers.find_roots(optimizer)
    reachable = copiers.reachable_from([*roots, attributes], avoiding=optimizer)
    if is_joblib:
        pickled = copiers.objects_pickled_with((roots[0], attributes), skipping=Stepper)
        return _record_for_joblib(optimizer._params, params, pickled, reachable)
    arrays = _by_owner(reachable)
    return [
        {"path": path, "alias": alias, "layout": _layout(param, alias)}
        for path, param in params.items()
        for alias in arrays.get(id(memory_owner(param)), [])
        if alias is not param
    ]


def _has_outside_references(optimizer: Stepper) -> bool:
    """False if only the containers hold the parameters, and only they hold their bases."""
    arrays: list[Any] = optimizer._current()
    index = 0
    while index < len(arrays):
        if isinstance(arrays[index].base, np.ndarray):
            arrays.append(arrays[index].base)
        index += 1
    return max(copiers.reference_counts(arrays)) > 1


def _refuse_partial_views(params: dict[Path, Array]) -> None:
    for path, param in params.items():
        if is_partial_view(param):
            raise TypeError(
                f"{describe_path(path)} is a view of a tensor or of part of an array, which a copy "
                "of this optimizer would not update; use state_dict() and load_state_dict()"
            )


def _by_owner(objects: list[Any]) -> dict[int, list[Array]]:
    """The non-empty arrays among the objects, grouped by the `id` of their memory's owner."""
    groups: dict[int, list[Array]] = {}
    for each in objects:
        if issubclass(type(each), np.ndarray) and each.size:
            groups.setdefault(id(memory_owner(each)), []).append(each)
    return groups


def _memory_axes(array: Array) -> list[int] | None:
    """The axes from the slowest to the fastest, or None if the array has gaps or runs backward."""
    axes = axes_in_memory(array)
    return axes if array.transpose(axes).flags.c_contiguous else None


def _layout(param: Array, alias: Array) -> State | None:
    """Where the parameter lies in the alias's memory, or None if it is not all in there."""
    axes = _memory_axes(alias)
    if axes is None or alias.nbytes != param.nbytes:
        return None
    offset = param.ctypes.data - alias.ctypes.data
    return {"axes": axes, "shape": alias.shape, "offset": offset, "strides": param.strides}


def _record_for_joblib(
    nested: Nested, params: dict[Path, Array], pickled: list[Any], reachable: list[Any]
) -> list[State]:
    """joblib keeps the identity of containers, so an alias is recorded by the one that holds it."""
    pickled_ids = set(map(id, pickled))
    holders = [each for each in reachable if id(each) in pickled_ids]
    own_containers = {id(item) for _, item in walk(nested)}
    places = _places_of_arrays([each for each in holders if id(each) not in own_containers])
    arrays = _by_owner(pickled)
    records = []
    for path, param in params.items():
        aliases = arrays.get(id(memory_owner(param)), [])
        if path and id(item_at(nested, path[:-1])) in pickled_ids:
            # The model holds this same container, so the parameter's own entry in it is no alias.
            # Nor is a view of part of the parameter, which the model just kept from its last pass.
            del aliases[[alias is param for alias in aliases].index(True)]
            aliases = [alias for alias in aliases if alias.nbytes == param.nbytes]
        if not aliases:
            continue
        alias = aliases[0]
        layout = None if alias is param else _layout(param, alias)
        if len(aliases) > 1 or id(alias) not in places or (alias is not param and layout is None):
            raise TypeError(
                f"joblib would store {describe_path(path)} apart from the other arrays that share "
                "its memory, so a loaded optimizer would not update them; use state_dict() and "
                "load_state_dict()"
            )
        records.append({"path": path, "place": places[id(alias)], "layout": layout})
    return records


def _places_of_arrays(holders: list[Any]) -> dict[int, tuple[Any, str, Any]]:
    """For the `id` of each array: its holder, "item" or "attribute", and its key or name."""
    items: dict[int, tuple[Any, str, Any]] = {}
    attributes: dict[int, tuple[Any, str, Any]] = {}
    for holder in holders:
        if isinstance(holder, dict | list | tuple):
            for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
                if isinstance(value, np.ndarray):
                    items[id(value)] = (holder, "item", key)
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, np.ndarray):
                attributes[id(value)] = (holder, "attribute", name)
    # An object's `__dict__` is among the dicts, but the object's copy gets another one.
    return items | attributes


class PendingLink:
    """One parameter of a copied optimizer, and the copies of its aliases."""

    def __init__(self, path: Path, param: Array) -> None:
        self.path = path
        self._param = weakref.ref(param)
        self._records: list[State] = []

    def add(self, record: State) -> None:
        # An alias that the copied model does not hold is freed after copying, and needs no link.
        if "alias" in record:
            record = record | {"alias": weakref.ref(record["alias"])}
        self._records.append(record)

    def replacement(self, optimizer: Stepper) -> Array | None:
        """The array that links the parameter to the model, or None if no link is missing.

        Raises:
            BrokenLinkError: No single array would do.
        """
        is_held_elsewhere = copiers.reference_counts([self._param()])[0] > 1
        param: Array = item_at(optimizer._params, self.path)
        if self._param() is not param:  # The user has replaced it.
            return None
        separated: list[tuple[Array, State]] = [
            (each, record)
            for record in self._records
            if (each := self._alias_in(record)) is not None and not np.may_share_memory(each, param)
        ]
        if not separated:
            return None
        alias, record = separated[0]
        layout = record["layout"]
        if "place" in record and layout is None:  # joblib copied the same array twice.
            return alias
        model_holds_both = "alias" in record and is_held_elsewhere
        if len(separated) > 1 or model_holds_both or not _has_layout(alias, layout):
            raise self._error()
        memory = np.asarray(alias).transpose(layout["axes"])
        return np.ndarray(param.shape, param.dtype, memory, layout["offset"], layout["strides"])

    def _alias_in(self, record: State) -> Any:
        """The alias's copy, or None if nothing holds it any more."""
        if "alias" in record:
            return record["alias"]()
        holder, kind, key = record["place"]
        try:
            return holder[key] if kind == "item" else getattr(holder, key)
        except (LookupError, AttributeError):
            raise self._error() from None

    def _error(self) -> BrokenLinkError:
        return BrokenLinkError(
            f"copying this optimizer separated {describe_path(self.path)} from other arrays that "
            "shared its memory, so a step would not update them; make a new optimizer over the "
            "model's arrays, and load this one's state_dict() into it"
        )


def _has_layout(alias: Array, layout: State | None) -> bool:
    if layout is None:
        return False
    return bool(alias.shape == layout["shape"] and _memory_axes(alias) == layout["axes"])


def pending_links(nested: Nested, records: list[State]) -> list[PendingLink]:
    """Turns the copy of what `record_aliases` gave into one link for each parameter."""
    links: dict[Path, PendingLink] = {}
    for record in records:
        path = record["path"]
        if path not in links:
            links[path] = PendingLink(path, item_at(nested, path))
        links[path].add(record)
    return list(links.values())
