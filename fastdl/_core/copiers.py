"""Finds what else is being copied, from inside an object's `__getstate__`.

Neither `pickle` nor `copy` tells an object that, but an optimizer has to know whether its model
is being copied with it.
"""

import copy
import gc
import inspect
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

# pickle and deepcopy take these by reference or not at all, so what they refer to is not copied.
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)
# Each level of containers around an object costs one pass over all of Python's objects.
_MAX_LEVELS = 8
_MAX_CONTAINERS_PER_LEVEL = 100


def reference_counts(objects: list[Any]) -> list[int]:
    """How many references each object has, besides the one in this list."""
    baseline, *counts = map(sys.getrefcount, [object(), *objects])
    return [count - baseline - 1 for count in counts]


def find_roots(member: object) -> tuple[list[Any], bool]:
    """Objects that lead to everything that is being copied along with `member`.

    Returns:
        The objects, and whether the copier is `joblib.dump`. For joblib and `copy.deepcopy` there
        is one object, their argument. The compiled pickler hides its argument, so for it they are
        all the containers around `member`, some of which may not be pickled.
    """
    frame = inspect.currentframe()
    roots = []
    while frame is not None and frame.f_code is not objects_pickled_with.__code__:
        if frame.f_code is copy.deepcopy.__code__:
            roots = [frame.f_locals["x"]]
        elif not roots and _is_joblib_dump(frame):
            return [frame.f_locals["obj"]], True
        frame = frame.f_back
    return roots or _containers_around(member), False


def _is_joblib_dump(frame: types.FrameType) -> bool:
    if frame.f_code.co_name != "dump" or frame.f_globals.get("__name__") != "pickle":
        return False
    return type(frame.f_locals["self"]).__module__ == "joblib.numpy_pickle"


def _containers_around(member: object) -> list[Any]:
    found: dict[int, Any] = {}
    level = [member]
    for _ in range(_MAX_LEVELS):
        level = [
            each
            for each in gc.get_referrers(*level)
            if each is not level and each is not found and id(each) not in found and _is_data(each)
        ]
        found.update((id(each), each) for each in level)
        if not 0 < len(level) <= _MAX_CONTAINERS_PER_LEVEL:
            break
    return list(found.values())


def _is_data(value: object) -> bool:
    is_globals = type(value) is dict and "__builtins__" in value
    return not is_globals and not issubclass(type(value), _OPAQUE)


def reachable_from(roots: Iterable[Any], *, avoiding: object) -> list[Any]:
    """The arrays, containers and other compound objects that the roots lead to."""
    found = {id(avoiding): avoiding}
    level = list(roots)
    while level:
        new = {
            id(each): each
            for each in level
            if (gc.is_tracked(each) or issubclass(type(each), (np.ndarray, dict, tuple)))
            and id(each) not in found
            and _is_data(each)
        }
        found.update(new)
        level = gc.get_referents(*new.values())
    return list(found.values())[1:]


class _DryRun(pickle.Pickler):
    """Visits what a pickle would hold, but neither writes it nor looks inside arrays."""

    def __init__(self, skipped_type: type) -> None:
        super().__init__(types.SimpleNamespace(write=id))
        self.visited: list[Any] = []
        self._skipped_types = (np.ndarray, skipped_type)

    def persistent_id(self, value: Any) -> int | None:
        self.visited.append(value)
        return 0 if isinstance(value, self._skipped_types) else None


def objects_pickled_with(root: object, *, skipping: type) -> list[Any]:
    """Every object in a pickle of `root`, once for each reference to it.

    Unlike `reachable_from`, this honors each `__getstate__`. It does not look inside instances
    of `skipping`.
    """
    dry_run = _DryRun(skipping)
    dry_run.dump(root)
    return dry_run.visited
