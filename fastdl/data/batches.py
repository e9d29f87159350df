"""Shuffled mini-batches, epoch after epoch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from fastdl import schedules
from fastdl._core.scalars import batch_size_at, check_batch_size, check_flag, check_integer
from fastdl._core.state import Change, apply_changes, check_keys
from fastdl._core.types import Seed, State
from fastdl.data._epoch import Cursor, Dataset, Epoch, split_rows
from fastdl.data._permute import resolve_seed

BatchSize = int | Callable[[int], int]


class Batches:
    """Mini-batches of the same rows from several arrays. Each loop over it is the next epoch.

    It yields tuples of arrays, or arrays if it was given only one. The order of the rows depends
    on the seed and the epoch alone.

    Args:
        *arrays: Arrays, SciPy sparse matrices, tables or lists with equally many rows. Arrays are
            not copied, so they may be memory maps of any size.
        batch_size: A number, or a function from the epoch to a number.
        seed: A non-negative integer, or a `Generator` or None to draw one.
        shuffle: Whether to shuffle the rows.
        drop_last: Whether to leave out a short last batch.
        merge_last: Whether to join a short last batch to the one before it.
        axis: The axis of the rows, or a tuple with one axis for each array. With one example per
            column it is 1 here, and 0 in BatchNorm.
        reuse: Whether each batch overwrites the one before. Otherwise batches can be kept.
        shard: `(rank, world_size)` gives this process every world_size-th row of the shared
            order, in batches of `batch_size`. All ranks get equally many batches: if the last
            batch has fewer rows than there are ranks, each rank without a row repeats one.

    Examples:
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
        self._batch_size = check_batch_size(batch_size, "batch_size")
        flags = _checked_flags(shuffle, drop_last, merge_last)
        self._shuffle, self._drop_last, self._merge_last = flags
        self._seed = resolve_seed(seed)
        self._cursor = Cursor()

    @property
    def epoch(self) -> int:
        """The epoch under way, or else the next one, from 0. Setting it restarts at that epoch."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cursor = Cursor(check_integer(epoch, "epoch", 0))

    @property
    def batch_size(self) -> BatchSize:
        """The number or function that was given. A new value applies from the next loop on."""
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
        """Whether the rows are shuffled."""
        return self._shuffle

    @property
    def drop_last(self) -> bool:
        """Whether a short last batch is left out."""
        return self._drop_last

    @property
    def merge_last(self) -> bool:
        """Whether a short last batch is joined to the one before it."""
        return self._merge_last

    def __len__(self) -> int:
        """The number of batches in the whole epoch under way, or else in the next one."""
        cursor = self._cursor
        if cursor.in_loop:
            size = cursor.batch_size
        else:
            size = batch_size_at(self._batch_size, cursor.epoch + cursor.started)
        count, _ = split_rows(self, self._data.rows, size)
        return count

    def __iter__(self) -> Iterator[Any]:
        """An iterator over the next epoch. Nothing changes until it is advanced."""
        if callable(self._batch_size):  # Raise at once if the function gives no valid size.
            epoch, _ = self._cursor.next_start()
            batch_size_at(self._batch_size, epoch)
        return Epoch(self)

    def state_dict(self) -> State:
        """The settings and the place in the stream of batches, as plain Python values.

        A batch size from `fastdl.schedules` is stored by its arguments. A state cannot hold any
        other function, and then loads only into a `Batches` whose `batch_size` is a function too.
        `reuse` and `shard` belong to the process, so they are not part of the state.
        """
        epoch, position = self._cursor.place()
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
        """Makes the next loop yield what the saved epoch had left. If it raises, nothing changed.

        Args:
            state: What `state_dict` gave, on any rank and with any number of ranks.
        """
        apply_changes(self._plan_load(state))

    def _plan_load(self, state: Mapping[str, Any]) -> list[Change]:
        check_keys(state, self.state_dict())
        rows = self._data.rows
        if check_integer(state["rows"], "state['rows']", 0) != rows:
            raise ValueError(f"state is for {state['rows']} rows, but the arrays have {rows}")
        epoch = check_integer(state["epoch"], "state['epoch']", 0)
        position = check_integer(state["position"], "state['position']", 0)
        if position > rows:
            raise ValueError(f"state['position'] is {position}, past the {rows} rows")
        if state["seed"] is None:
            raise TypeError("state['seed'] must be an integer, not None")
        size = schedules.resume(state["batch_size"], self._batch_size, name="batch_size", at=epoch)
        shuffle, drop_last, merge_last = _checked_flags(
            state["shuffle"], state["drop_last"], state["merge_last"]
        )
        attributes = {
            "_batch_size": check_batch_size(size, "batch_size"),
            "_shuffle": shuffle,
            "_drop_last": drop_last,
            "_merge_last": merge_last,
            "_seed": resolve_seed(state["seed"]),
            "_cursor": Cursor(epoch, position),
        }
        return [partial(vars(self).update, attributes)]

    def __getstate__(self) -> State:
        """A copy resumes as it would from `state_dict`."""
        state: State = vars(self) | {"_data": self._data.arguments()}
        state["_epoch"], state["_position"] = state.pop("_cursor").place()
        return state

    def __setstate__(self, pickled: State) -> None:
        state = dict(pickled)
        state.pop("_running", None)  # Release 0.1.0 pickled this, and the Dataset itself.
        if not isinstance(state["_data"], Dataset):
            state["_data"] = Dataset(*state["_data"])
        state["_cursor"] = Cursor(state.pop("_epoch"), state.pop("_position"))
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"<Batches of {self._batch_size!r} from {self._data.rows} rows, epoch {self.epoch}>"


def _checked_flags(shuffle: bool, drop_last: bool, merge_last: bool) -> tuple[bool, bool, bool]:
    shuffle = check_flag(shuffle, "shuffle")
    drop_last = check_flag(drop_last, "drop_last")
    merge_last = check_flag(merge_last, "merge_last")
    if drop_last and merge_last:
        raise ValueError("a short last batch can be dropped or merged, but not both")
    return shuffle, drop_last, merge_last


def _checked_shard(shard: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (rank, world_size), not {shard!r}")
    rank = check_integer(shard[0], "rank", 0)
    world_size = check_integer(shard[1], "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but shard is {shard}")
    return rank, world_size
