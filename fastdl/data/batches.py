"""Shuffled mini-batches, epoch after epoch."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastdl import schedules
from fastdl._core.scalars import batch_size_at, check_batch_size, check_flag, check_integer
from fastdl._core.state import check_keys
from fastdl._core.types import Array, Seed, State
from fastdl.data._epoch import Cursor, Dataset, Epoch
from fastdl.data._permute import permutation, resolve_seed

BatchSize = int | Callable[[int], int]


class Batches:
    """Mini-batches of several arrays in unison. Each iteration is the next epoch.

    It yields tuples, or the array itself where there is one. The order depends on the seed and
    the epoch alone. Arrays are read where they lie, so they may be memory maps of any size.

    Args:
        arrays: Of any dtype and rank, or SciPy sparse matrices.
        batch_size: A number, or a function of the epoch.
        seed: An integer from 0, or a `Generator` or None to draw one.
        drop_last: Whether to leave out a short last batch.
        merge_last: Whether to join a short last batch to the one before it.
        axis: The axis of the rows, or a tuple with one for each array. With one example per
            column it is 1 here, and 0 in BatchNorm.
        reuse: Whether each batch overwrites the one before. Otherwise batches can be kept.
        shard: `(rank, world_size)` gives this process every world_size-th row of the shared
            order, in batches of `batch_size`. All ranks get equally many batches, so where fewer
            rows than ranks are left for the last, the other ranks each repeat a row.

    >>> batches = fastdl.Batches(np.eye(5), np.arange(5), batch_size=2, seed=0)
    >>> [len(y) for X, y in batches]
    [2, 2, 1]
    >>> batches.epoch
    1
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: BatchSize,
        seed: Seed = None,
        shuffle: bool = True,
        drop_last: bool = False,
        merge_last: bool = False,
        axis: int | tuple[int, ...] = 0,
        reuse: bool = False,
        shard: tuple[int, int] | None = None,
    ) -> None:
        self._data = Dataset(arrays, axis)
        self._reuse = check_flag(reuse, "reuse")
        self._rank, self._world_size = (0, 1) if shard is None else _checked_shard(shard)
        if shard is not None and seed is None and shuffle:
            raise ValueError("shard needs a seed, the same on all ranks, to give them one order")
        self._configure(batch_size, seed, shuffle, drop_last, merge_last)
        self._move_to(0, 0)

    def _configure(
        self, batch_size: BatchSize, seed: Seed, shuffle: bool, drop_last: bool, merge_last: bool
    ) -> None:
        flags = (
            check_flag(shuffle, "shuffle"),
            check_flag(drop_last, "drop_last"),
            check_flag(merge_last, "merge_last"),
        )
        if drop_last and merge_last:
            raise ValueError("a short last batch can be dropped or merged, but not both")
        seed, self.batch_size = resolve_seed(seed), batch_size
        self._seed, (self._shuffle, self._drop_last, self._merge_last) = seed, flags

    def _move_to(self, epoch: int, position: int) -> None:
        # A position counts the rows of the epoch that all ranks together have yielded.
        self._epoch, self._position = epoch, position
        self._running: Cursor | None = None

    def _progress(self) -> tuple[int, int]:
        running = self._running
        if running is None:
            return self._epoch, self._position
        if running.ended:
            return self._epoch + 1, 0
        if running.yielded == running.count:
            return self._epoch, self._data.rows
        return self._epoch, self._position + running.yielded * running.size * self._world_size

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next, from 0. Setting it starts that epoch afresh."""
        return self._progress()[0]

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._move_to(check_integer(epoch, "epoch", 0), 0)

    @property
    def batch_size(self) -> BatchSize:
        """As given. It can be set, and holds from the next iteration."""
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: BatchSize) -> None:
        self._batch_size = check_batch_size(size, "batch_size")

    @property
    def seed(self) -> int:
        """The seed, as given or as drawn."""
        return self._seed

    @property
    def shuffle(self) -> bool:
        return self._shuffle

    @property
    def drop_last(self) -> bool:
        return self._drop_last

    @property
    def merge_last(self) -> bool:
        return self._merge_last

    def _cut(self, rows: int, size: int) -> tuple[int, int]:
        """How many batches all ranks make of `rows`, and how many rows those hold."""
        whole, rest = divmod(rows, size * self._world_size)
        if self._drop_last or not rest:
            return whole, rows - rest
        if self._merge_last and whole:
            return whole, rows
        return whole + 1, rows + max(0, self._world_size - rest)

    def __len__(self) -> int:
        """The number of batches in the whole of the epoch being iterated, or else of the next."""
        moved_on = self._running is not None and (self._running.ended or self._running.dropped)
        return self._cut(self._data.rows, batch_size_at(self._batch_size, self._epoch + moved_on))[
            0
        ]

    def __iter__(self) -> Iterator[Any]:
        rows = self._data.rows
        epoch, start = (self._epoch + 1, 0) if self._running else (self._epoch, self._position)
        size = batch_size_at(self._batch_size, epoch)
        count, used = self._cut(rows - start, size)
        order: Array = (
            permutation(rows, self._seed, epoch)
            if self._shuffle
            else np.arange(rows, dtype=np.int64)
        )
        own = order[start + self._rank : start + used : self._world_size]
        if self._world_size > 1:
            # This rank's first place past the end of the order, if it is used, wraps round.
            beyond = start + self._rank + len(own) * self._world_size
            own = np.append(own, order[beyond % rows]) if beyond < start + used else own.copy()
        self._move_to(epoch, start)
        self._running = Cursor(size, count)
        return Epoch(self._data, own, self._running, self._reuse)

    def state_dict(self) -> State:
        """The settings and the place in the stream, as plain Python.

        A batch size from `fastdl.schedules` is stored by its arguments. Any other function is not
        stored, and loading then leaves `batch_size` as it is.
        """
        epoch, position = self._progress()
        return {
            "rows": self._data.rows,
            "epoch": epoch,
            "position": position,
            "batch_size": schedules.to_state(self._batch_size),
            "seed": self._seed,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "merge_last": self._merge_last,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration yield what the saved epoch had left.

        The state may come from any rank, and from another number of ranks.
        """
        check_keys(state, self.state_dict())
        rows = self._data.rows
        if state["rows"] != rows:
            raise ValueError(f"state is of {state['rows']} rows, but the arrays have {rows}")
        epoch = check_integer(state["epoch"], "state['epoch']", 0)
        position = check_integer(state["position"], "state['position']", 0)
        if position > rows:
            raise ValueError(f"state['position'] is {position}, past the {rows} rows")
        if state["seed"] is None:
            raise TypeError("state['seed'] must be an integer, not None")
        self._configure(
            schedules.from_state(state["batch_size"], self._batch_size),
            *(state[name] for name in ("seed", "shuffle", "drop_last", "merge_last")),
        )
        self._move_to(epoch, position)

    def __getstate__(self) -> State:
        """A copy resumes as from `state_dict`."""
        epoch, position = self._progress()
        return vars(self) | {"_epoch": epoch, "_position": position, "_running": None}

    def __repr__(self) -> str:
        return f"<Batches of {self._batch_size!r} from {self._data.rows} rows, epoch {self.epoch}>"


def _checked_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (rank, world_size), not {shard!r}")
    rank, world_size = check_integer(shard[0], "rank", 0), check_integer(shard[1], "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but shard is {shard}")
    return rank, world_size
