from collections.abc import Iterator
from typing import Any

from fastdl._core.types import Array

class Dataset:
    def __init__(self, arrays: tuple[Any, ...], axis: int | tuple[int, ...]) -> None: ...
    @property
    def rows(self) -> int: ...
    def take(self, order: Array) -> Any: ...

class Cursor:
    size: int
    count: int
    yielded: int
    ended: bool
    dropped: bool
    def __init__(self, size: int, count: int) -> None: ...

class Epoch(Iterator[Any]):
    def __init__(self, data: Dataset, order: Array, cursor: Cursor, reuse: bool) -> None: ...
    def __next__(self) -> Any: ...
