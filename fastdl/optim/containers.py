"""Finds and replaces items in the nested containers that hold an optimizer's parameters."""

import operator
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from fastdl._core.layers import layer_params_ids
from fastdl._core.state import Change, plan_copies
from fastdl._core.types import Nested

# The keys and indices that lead from the outermost container to an item.
Path: TypeAlias = tuple[Any, ...]
PlacedDict: TypeAlias = tuple[Path, dict[Any, Any]]


def walk(nested: Nested, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every container and array, with its path."""
    yield path, nested
    if isinstance(nested, dict | list | tuple):
        for key, item in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from walk(item, (*path, key))


def item_at(nested: Nested, path: Path) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def describe_path(path: Path) -> str:
    return "params" + "".join(f"[{key!r}]" for key in path)


def inner_dicts(params: Nested) -> list[PlacedDict]:
    return [(path, item) for path, item in walk(params) if path and isinstance(item, dict)]


def plan_replacements(nested: Nested, items: Mapping[Path, Any]) -> tuple[Nested, list[Change]]:
    """Plans to put each item at its path. Dicts and lists are edited, and tuples are rebuilt.

    Returns:
        What takes the place of `nested` itself, and the edits.
    """
    if () in items:
        return items[()], []
    items_by_key: dict[Any, dict[Path, Any]] = {}
    for path, item in items.items():
        items_by_key.setdefault(path[0], {})[path[1:]] = item
    changes: list[Change] = []
    replaced = {}
    for key, inner_items in items_by_key.items():
        child, inner_changes = plan_replacements(nested[key], inner_items)
        changes += inner_changes
        if child is not nested[key]:
            replaced[key] = child
    if replaced and isinstance(nested, tuple):
        children = [replaced.get(index, child) for index, child in enumerate(nested)]
        return tuple.__new__(type(nested), children), changes
    changes += [partial(operator.setitem, nested, key, child) for key, child in replaced.items()]
    return nested, changes


def plan_layer_repairs(
    params: Nested, watched: list[PlacedDict]
) -> tuple[list[PlacedDict], list[Change]]:
    """Plans to put back each layer's `params` dict that a plain dict has replaced.

    `params.update(loaded)` does that to `params = {"bn": layer.params}`. The layer goes on reading
    its own dict, so the loaded values are copied into that one. Other dicts are left as they are.

    Args:
        params: The optimizer's parameters, which must still nest as they did.
        watched: The dicts that may belong to layers, each with the path where it was last seen.

    Returns:
        The dicts to watch from then on, and the edits.
    """
    owned = layer_params_ids()
    still_watched: list[PlacedDict] = []
    copies: list[Change] = []
    displaced = {}
    for path, original in watched:
        current = item_at(params, path)
        if id(current) in owned:
            still_watched.append((path, current))
        elif id(original) in owned:
            names = [describe_path((*path, key)) for key in original]
            values = [current[key] for key in original]
            copies += plan_copies(list(original.values()), values, names)
            displaced[path] = original
            still_watched.append((path, original))
    # A dict can only have been replaced inside a dict or list, so `params` itself stays.
    _, edits = plan_replacements(params, displaced)
    return still_watched, copies + edits
