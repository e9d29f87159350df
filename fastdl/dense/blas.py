"""Puts matrix products on our own threads while a network runs.

A BLAS keeps its threads spinning between products, which leaves no core for the kernels between
them. So we hold it to one thread, and give each of our threads a strip of each product.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastdl._core.config import get_num_threads

# OpenBLAS's names for the kernels that multiply small matrices without packing them.
_UNPACKED = {"SkylakeX", "Cooperlake", "SapphireRapids"}


class Split(NamedTuple):
    """How `multiply` splits a product. By default it stays whole, on the BLAS's own threads."""

    strips: int = 1
    in_blocks: bool = False


@functools.cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController  # It would slow the import of fastdl.

    return ThreadpoolController().select(user_api="blas")


@functools.cache
def _gains_from_blocks() -> bool:
    kernels = {each.get("architecture") for each in _libraries().info()}
    return bool(kernels) and kernels <= _UNPACKED


class _Hold:
    """The limit is the whole process's, so the first caller sets it and the last lifts it."""

    def __init__(self) -> None:
        self.lock, self.holders, self.blas_threads = threading.Lock(), 0, 1
        self.limit: Any = None

    def reset_in_child(self) -> None:
        if self.holders:
            self.limit.restore_original_limits()
        self.lock, self.holders = threading.Lock(), 0


_hold = _Hold()
os.register_at_fork(after_in_child=_hold.reset_in_child)


@contextlib.contextmanager
def own_threads() -> Iterator[Split]:
    """Holds the BLAS to one thread, and yields how to split products between our own threads.

    A BLAS whose threads cannot be limited keeps them, and its products are not split.
    """
    with _hold.lock:
        if not _hold.holders:
            counts = [library.num_threads for library in _libraries().lib_controllers]
            _hold.blas_threads, _hold.limit = max(counts, default=1), _libraries().limit(limits=1)
        _hold.holders += 1
    try:
        yield Split(min(get_num_threads(), _hold.blas_threads), _gains_from_blocks())
    finally:
        with _hold.lock:
            _hold.holders = max(_hold.holders - 1, 0)
            if not _hold.holders:
                _hold.limit.restore_original_limits()
