"""Steps of gradient descent on a network's cost."""

import math
from functools import partial

import numpy as np

from fastdl._buffers import zeros_beside
from fastdl._kernels.optim import sum_of_squares
from fastdl._types import Array
from fastdl.mlp.inputs import Examples, Scaling
from fastdl.mlp.network import DECAY, Network
from fastdl.mlp.tape import Tape
from fastdl.optim import Optimizer


class DivergenceError(FloatingPointError, ValueError):
    """Training has produced numbers that are not finite."""


def diverged(step: int, sign: object) -> DivergenceError:
    return DivergenceError(
        f"training diverged at step {step}: {sign}. Start again, or from a checkpoint, with a "
        "smaller learning rate, standardized inputs and targets, BatchNorm, or max_grad_norm."
    )


class Descent:
    """The cost of a batch is its mean loss plus (l2/2B)·Σ‖W‖², where B is its total weight."""

    def __init__(self, network: Network, examples: Examples, scaling: Scaling, seed: int) -> None:
        X = examples.X
        # A row of a column-major array costs a cache miss per value, in every epoch.
        if isinstance(X, np.ndarray) and abs(X.strides[1]) > abs(X.strides[0]) > 0:
            examples = examples if _is_mapped(X) else examples._replace(X=np.ascontiguousarray(X))
        self.network, self.rows, self.dropout = network, X.shape[0], 0.0
        self.grads = {name: list(zeros_beside(group)) for name, group in network.params.items()}
        self._tapes: dict[tuple[int, float], Tape] = {}
        self._weights = examples.weights
        self._bound: list[Array] = []
        self._new_tape = partial(Tape, network, self.grads, examples, scaling, seed)

    def begin_epoch(self, rows: Array) -> Array:
        """Returns the rows to train on: those of weight 0 must stay out of BatchNorm."""
        bound = [array for group in self.network.params.values() for array in group]
        if list(map(id, bound)) != list(map(id, self._bound)):  # A callback has replaced one.
            self._tapes, self._bound = {}, bound
        weights = self._weights if self.network.normalizes else None
        return rows if weights is None else rows[weights[rows] > 0]

    def batch_end(self, first: int, size: int, rows: int) -> int:
        """Where the batch from row `first` ends. BatchNorm cannot train on a lone last row."""
        if not self.network.normalizes:
            return min(first + size, rows)
        if size < 2 or rows < 2:
            raise ValueError("BatchNorm needs more than 1 sample in a batch; use batchnorm=None")
        return first + size if first + size < rows - 1 else rows

    def differentiate(
        self, indices: Array, step: int, strips: int, decay: float = DECAY
    ) -> tuple[float, float]:
        """Fills `grads` with the gradient of the mean loss. Returns that loss, and B."""
        kind = len(indices), self.dropout
        if kind not in self._tapes:
            if len(self._tapes) == 2:  # An epoch needs two; a growing batch would need ever more.
                self._tapes.clear()
            self._tapes[kind] = self._new_tape(*kind)
        return self._tapes[kind].run(indices, step, strips, decay)

    def penalty(self, strength: float) -> float:
        return strength / 2 * sum_of_squares(self.network.params["weights"]) if strength else 0.0

    def step(
        self, optimizer: Optimizer, indices: Array, l2: float, strips: int
    ) -> tuple[float, float, float]:
        """Returns the loss and the penalty before the update, and B. B = 0 skips the batch."""
        try:
            loss, weight = self.differentiate(indices, optimizer.steps, strips)
            if not weight:
                return 0.0, 0.0, 0.0
            penalty = self.penalty(l2 / weight)
            if not math.isfinite(loss + penalty):
                raise FloatingPointError(f"the cost is {loss + penalty}")
            optimizer._step_with_l2(self.grads, l2 / weight, len(self.grads["weights"]))
        except FloatingPointError as error:
            raise diverged(optimizer.steps + 1, error) from None
        return loss, penalty, weight

    def check_weights(self, step: int) -> None:
        """Each step finds what the one before it broke, which leaves only the last unchecked."""
        if not all(sum_of_squares(group) < math.inf for group in self.network.params.values()):
            raise diverged(step, "the weights are not finite")


def _is_mapped(array: Array) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array.base, np.ndarray) and _is_mapped(array.base)
    )
