"""Steps of gradient descent on a network's cost."""

import math
from functools import partial

import numpy as np

from fastdl._core.buffers import zeros_beside
from fastdl._core.types import Array
from fastdl.dense.blas import Cuts
from fastdl.dense.network import DECAY, Network
from fastdl.mlp.inputs import Examples, Scaling
from fastdl.mlp.tape import Tape
from fastdl.optim import Optimizer
from fastdl.optim._elementwise import sum_of_squares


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
        self._tapes: dict[tuple[int, float, Cuts, float], Tape] = {}
        self._normalizes = network.normalizes
        self._sample_weight = examples.sample_weight if self._normalizes else None
        self._bound: list[Array] = []
        self._new_tape = partial(Tape, network, self.grads, examples, scaling, seed)

    def begin_epoch(self, rows: Array) -> Array:
        """Returns the rows to train on: those of weight 0 must stay out of BatchNorm."""
        bound = [array for group in self.network.params.values() for array in group]
        if list(map(id, bound)) != list(map(id, self._bound)):  # A callback has replaced one.
            self._tapes, self._bound = {}, bound
        return rows if self._sample_weight is None else rows[self._sample_weight[rows] > 0]

    def batch_end(self, first: int, size: int, rows: int) -> int:
        """Where the batch from row `first` ends."""
        if self._normalizes and (size < 2 or rows < 2):
            raise ValueError("BatchNorm needs more than 1 sample in a batch; use batchnorm=None")
        if self._normalizes and first + size == rows - 1:
            # Sharing with the lone row, not joining it, keeps the count that schedules expect.
            return rows - (size + 1) // 2 if size > 2 else rows
        return min(first + size, rows)

    def differentiate(
        self, indices: Array, step: int, cuts: Cuts, decay: float = DECAY
    ) -> tuple[float, float]:
        """Fills `grads` with the gradient of the mean loss. Returns that loss, and B."""
        kind = len(indices), self.dropout, cuts, decay
        if (tape := self._tapes.get(kind)) is None:
            if len(self._tapes) == 3:  # Enough for an epoch; a growing batch would need ever more.
                self._tapes.clear()
            tape = self._tapes[kind] = self._new_tape(*kind)
        return tape.run(indices, step)

    def penalty(self, strength: float) -> float:
        return strength / 2 * sum_of_squares(self.network.params["weights"]) if strength else 0.0

    def step(
        self, optimizer: Optimizer, indices: Array, l2: float, cuts: Cuts
    ) -> tuple[float, float, float]:
        """Returns the loss and the penalty before the update, and B. B = 0 skips the batch."""
        try:
            loss, weight = self.differentiate(indices, optimizer.steps, cuts)
            if not weight:
                return 0.0, 0.0, 0.0
            penalty = self.penalty(l2 / weight)
            if not math.isfinite(loss + penalty):
                raise FloatingPointError(f"the cost is {loss + penalty}")
            coefficients = {"weights": l2 / weight, "biases": 0.0, "gammas": 0.0, "betas": 0.0}
            with optimizer.l2_penalty(coefficients):
                optimizer.step(self.grads)
        except FloatingPointError as error:
            raise diverged(optimizer.steps + 1, error) from None
        return loss, penalty, weight

    def full_gradient(self, rows: Array, l2: float, cuts: Cuts) -> tuple[float, float]:
        """Fills `grads` with the gradient of the whole cost. Returns the loss and the penalty."""
        loss, weight = self.differentiate(rows, 0, cuts, decay=0)
        for dW, W in zip(self.grads["weights"], self.network.params["weights"], strict=True):
            dW += l2 / weight * W
        return loss, self.penalty(l2 / weight)

    def check_weights(self, step: int) -> None:
        """Each step finds what the one before it broke, which leaves only the last unchecked."""
        if not all(sum_of_squares(group) < math.inf for group in self.network.params.values()):
            raise diverged(step, "the weights are not finite")


def _is_mapped(array: Array) -> bool:
    return isinstance(array, np.memmap) or (
        isinstance(array.base, np.ndarray) and _is_mapped(array.base)
    )
