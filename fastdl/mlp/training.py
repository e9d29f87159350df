"""The epochs of `MLP.fit`."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdl._core.scalars import batch_size_at
from fastdl._core.types import State
from fastdl.data._permute import permutation
from fastdl.dense.blas import own_threads
from fastdl.mlp.descent import Descent
from fastdl.mlp.inputs import Examples
from fastdl.mlp.interrupts import deferred_interrupts
from fastdl.mlp.learned import Learned, Progress
from fastdl.mlp.prediction import evaluate

if TYPE_CHECKING:
    from fastdl.mlp.model import MLP


class _Best:
    """The arrays that had the least validation loss, `age` epochs ago."""

    def __init__(self, learned: Learned) -> None:
        self._learned, self._loss, self.age = learned, math.inf, 0
        self._arrays: State | None = None

    def offer(self, loss: float) -> None:
        self.age += 1
        if loss < self._loss:
            self._loss, self._arrays, self.age = loss, self._learned.copy_arrays(), 0

    def restore(self) -> None:
        if self._arrays:
            self._learned.restore_arrays(self._arrays)
            self._learned.progress = Progress()  # The steps of an unfinished epoch are undone.


class Fit:
    """One call of `fit`. It reads the network's adjustable settings at the start of each epoch."""

    def __init__(
        self, net: "MLP", learned: Learned, examples: Examples, validation: Examples | None
    ) -> None:
        self._net, self._learned, self._validation = net, learned, validation
        self._descent = Descent(learned.network, examples, learned.scaling, net.seed)
        self._rows = self._descent.rows
        self._descent.batch_end(0, self._size_in(len(net.history.cost)), self._rows)

    def run(
        self,
        epochs: int,
        early_stopping: int | None,
        callback: "Callable[[MLP], object] | None",
        progress: bool | None,
    ) -> None:
        from tqdm import tqdm  # It would slow the import of fastdl.

        net, hidden = self._net, None if progress is None else not progress
        best = _Best(self._learned) if early_stopping else None
        if best and net.history.cost:
            best.offer(self._validate()[0])
        try:
            with tqdm(
                total=epochs * self._rows, unit="row", unit_scale=True, disable=hidden
            ) as bar:
                for _ in range(epochs):
                    with deferred_interrupts() as allow_interrupt:
                        self._epoch(bar, allow_interrupt)
                        if best:
                            best.offer(net.history.validation_loss[-1])
                    answer = callback and callback(net)
                    if (
                        (best and best.age == early_stopping)
                        or answer is True
                        or answer is np.True_
                    ):
                        break
        finally:
            if best:
                with deferred_interrupts():
                    best.restore()

    def _size_in(self, epoch: int) -> int:
        return min(batch_size_at(self._net.batch_size or self._rows, epoch), self._rows)

    def _validate(self) -> tuple[float, float]:
        if self._validation is None:
            return math.nan, math.nan
        return evaluate(self._learned.network, self._validation, self._learned.scaling)

    def _epoch(self, bar: Any, allow_interrupt: Callable[[], None]) -> None:
        """Trains on what is left of the epoch, and records it. Ctrl-C falls between two steps."""
        net, learned, descent, history = self._net, self._learned, self._descent, self._net.history
        epoch = len(history.cost)
        order = descent.begin_epoch(permutation(self._rows, net.seed, epoch))
        size = self._size_in(epoch)
        l2 = net.l2 * (size / self._size_in(0))  # A growing batch keeps the first epoch's l2/B.
        learned.optimizer.lr, descent.dropout = net.lr, net.dropout
        if learned.progress.rows != len(order):
            learned.progress = Progress(len(order))
        progress = learned.progress
        bar.update(progress.position + self._rows - len(order))
        with own_threads() as cuts:
            while progress.position < len(order):
                allow_interrupt()
                first = progress.position
                rows = order[first : descent.batch_end(first, size, len(order))]
                loss, penalty, weight = descent.step(learned.optimizer, rows, l2, cuts)
                if weight:
                    history.batch_cost.append(loss + penalty)
                progress.position += len(rows)
                progress.cost += (loss + penalty) * weight
                progress.weight += weight
                bar.update(len(rows))
            descent.check_weights(learned.optimizer.steps)
            validation_loss, validation_accuracy = self._validate()
            history.cost.append(progress.cost / progress.weight)
            history.steps.append(learned.optimizer.steps)
            history.validation_loss.append(validation_loss)
            history.validation_accuracy.append(validation_accuracy)
            learned.progress = Progress()
        bar.set_postfix_str(f"epoch {epoch + 1}, cost {history.cost[-1]:.4g}", refresh=False)
