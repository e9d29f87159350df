from typing import Any

from numpy.typing import ArrayLike

from fastdl._core.types import Array

def is_sparse(value: object) -> bool: ...
def take(X: Any, indices: ArrayLike, *, axis: int = 0, out: Array | None = None) -> Any: ...
