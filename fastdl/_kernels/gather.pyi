from typing import Any

from numpy.typing import ArrayLike

from fastdl._types import Array

def is_sparse(value: object) -> bool: ...
def take(array: Any, indices: ArrayLike, axis: int, out: Array | None) -> Any: ...
