"""Everything that training changes, and snapshots of it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from fastdl._core.scalars import check_integer, check_real
from fastdl._core.state import check_keys, copy_into
from fastdl._core.tree import Tree
from fastdl._core.types import State
from fastdl.dense.network import Arrays, Network
from fastdl.optim import Optimizer


class EpochProgress:
    """How far the epoch under way has come.

    Attributes:
        rows: How many rows the epoch has.
        position: How many of them have been trained on.
        cost: The sum of the batches' costs so far, each times its weight.
        weight: The sum of those weights.
    """

    def __init__(self, rows: int = 0, checksum: Callable[[], int] | int | None = None) -> None:
        self.rows, self.position = rows, 0
        self.cost, self.weight = 0.0, 0.0
        self._checksum = checksum

    def data_checksum(self) -> int | None:
        """Identifies the epoch's data. Only an unfinished epoch needs it, so it is found late."""
        if callable(self._checksum):
            self._checksum = self._checksum()
        return self._checksum

    def state_dict(self) -> State:
        return {
            "rows": self.rows,
            "position": self.position,
            "cost": self.cost,
            "weight": self.weight,
            "data_checksum": self.data_checksum(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "EpochProgress":
        check_keys(state, cls().state_dict(), "the epoch's progress")
        checksum = state["data_checksum"]
        progress = cls(
            check_integer(state["rows"], "rows", 0),
            None if checksum is None else check_integer(checksum, "data_checksum", 0),
        )
        progress.position = check_integer(state["position"], "position", 0)
        progress.cost = check_real(state["cost"], "cost")
        progress.weight = check_real(state["weight"], "weight")
        finished_without_weight = 0 < progress.position == progress.rows and not progress.weight
        if progress.position > progress.rows or progress.weight < 0 or finished_without_weight:
            raise ValueError(
                f"an epoch of {progress.rows} rows cannot be at position {progress.position} "
                f"with a weight of {progress.weight}"
            )
        return progress


class TrainingState:
    """A network, its optimizer, and their place in the run.

    Attributes:
        epoch: How many epochs led to the current weights. It picks the next order and batch size.
        undone_steps: How many updates were made and then undone by early stopping.
    """

    def __init__(self, network: Network, optimizer: Optimizer) -> None:
        self.network, self.optimizer = network, optimizer
        self.epoch, self.progress = 0, EpochProgress()
        self.undone_steps = 0

    def snapshot(self) -> State:
        """A copy that `restore` takes, and that a file can hold."""
        arrays = self._arrays()
        return {
            "arrays": {name: [array.copy("K") for array in arrays[name]] for name in arrays},
            # The rate is a setting of the model, so `restore` ignores this placeholder.
            "optimizer": self.optimizer.state_dict() | {"lr": 0.0},
            "epoch": self.epoch,
            "progress": self.progress.state_dict(),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        check_keys(snapshot, ["arrays", "optimizer", "epoch", "progress"], "a snapshot")
        arrays = self._arrays()
        tree = Tree(arrays)
        values = tree.flatten(snapshot["arrays"], "arrays")
        copy_into(tree.flatten(arrays, "arrays"), values, tree.names("arrays"))
        lr, steps = self.optimizer.lr, self.optimizer.steps
        self.optimizer.load_state_dict(snapshot["optimizer"])
        self.optimizer.lr = lr
        self.undone_steps += steps - self.optimizer.steps
        self.epoch = check_integer(snapshot["epoch"], "epoch", 0)
        self.progress = EpochProgress.from_state(snapshot["progress"])

    def _arrays(self) -> Arrays:
        return self.network.params | self.network.statistics


class BestEpoch:
    """The training state that had the least validation loss.

    One of the best state and the latest state is live, and the other is kept in `set_aside`.

    Attributes:
        loss: The least validation loss so far.
        epochs_since: How many epochs have ended since then.
        is_live: Whether the network has gone back to the best state.
        set_aside: A snapshot of the state that is not live, or None if there is no other state.
    """

    def __init__(self, loss: float = math.inf) -> None:
        self.loss, self.epochs_since = loss, 0
        self.is_live = False
        self.set_aside: State | None = None

    def offer(self, loss: float, state: TrainingState) -> None:
        if loss < self.loss:
            self.loss, self.epochs_since, self.set_aside = loss, 0, state.snapshot()
        else:
            self.epochs_since += 1

    def return_to_best(self, state: TrainingState) -> None:
        if self.set_aside is None:
            return
        if self.epochs_since or state.progress.position:
            self._swap(state)
        else:
            self.set_aside = None
        self.is_live = True

    def return_to_latest(self, state: TrainingState) -> None:
        """Undoes `return_to_best`, so that training goes on as if it had never stopped."""
        if self.set_aside is None:
            self.set_aside = state.snapshot()
        else:
            self._swap(state)
        self.is_live = False

    def _swap(self, state: TrainingState) -> None:
        assert self.set_aside is not None
        other, self.set_aside = self.set_aside, state.snapshot()
        state.restore(other)
