"""Type aliases that several modules share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# An array, or any nesting of lists, tuples and dicts of arrays.
Nested: TypeAlias = Any
State: TypeAlias = dict[str, Any]
Rate: TypeAlias = float | Callable[[int], float]
Seed: TypeAlias = "int | np.integer[Any] | np.random.Generator | None"
