"""The epochs of `MLP.fit`."""

import math
from collections.abc import Callable

import numpy as np

from fastdl._kernels import dense
from fastdl._types import Array
from fastdl.mlp import prediction
from fastdl.mlp.blas import own_threads
from fastdl.mlp.descent import Descent
from fastdl.mlp.history import History
from fastdl.mlp.inputs import Examples, Scaling
from fastdl.mlp.interrupts import deferred_interrupts
from fastdl.mlp.learned import Learned, Progress
from fastdl.mlp.network import Network


def run_epoch(
    descent: Descent,
    learned: Learned,
    history: History,
    *,
    order: Array,
    size: int,
    l2: float,
    validation: Examples | None,
    advance: Callable[[int], object],
) -> None:
    """Trains on what is left of the epoch, and records it. An interrupt falls between two steps."""
    if learned.progress.rows != len(order):
        learned.progress = Progress(len(order))
    progress = learned.progress
    advance(progress.position)
    with deferred_interrupts() as allow_interrupt, own_threads() as strips:
        while progress.position < len(order):
            allow_interrupt()
            indices = order[
                progress.position : descent.batch_end(progress.position, size, len(order))
            ]
            loss, penalty, weight = descent.step(learned.optimizer, indices, l2, strips)
            if weight:
                history.batch_cost.append(loss + penalty)
            progress.position += len(indices)
            progress.cost += (loss + penalty) * weight
            progress.weight += weight
            advance(len(indices))
        descent.check_weights(learned.optimizer.steps)
        scores = evaluate(descent.network, validation, learned.scaling) if validation else None
        history.cost.append(progress.cost / progress.weight)
        history.steps.append(learned.optimizer.steps)
        history.validation_loss.append(scores[0] if scores else math.nan)
        history.validation_accuracy.append(scores[1] if scores else math.nan)
        learned.progress = Progress()


def evaluate(network: Network, examples: Examples, scaling: Scaling) -> tuple[float, float]:
    """The mean loss, and the share of rows that are wholly right (NaN for regression)."""
    X, targets, weights = examples
    loss, right, total = (
        0.0,
        0.0,
        float(len(targets) if weights is None else weights.sum(dtype=float)),
    )
    for rows, z in prediction.outputs(network, X, scaling):
        own_weights = None if weights is None else weights[rows]
        if network.loss == "cross_entropy":
            hits = z.argmax(axis=1) == targets[rows]
        elif network.loss == "binary_cross_entropy":
            hits = ((z > 0) == (targets[rows] > 0.5)).all(axis=1)
        else:
            hits = np.full(len(z), math.nan)
        right += float(hits.sum() if own_weights is None else hits @ own_weights.astype(float))
        loss += dense.loss_and_gradient(z, targets[rows], own_weights, network.loss, 1 / total)
    return loss, right / total


class EarlyStopping:
    """Keeps the arrays of the epoch with the least validation loss."""

    def __init__(self, learned: Learned, patience: int) -> None:
        self._learned, self._patience = learned, patience
        self._best_loss, self._best, self._waited = math.inf, learned.copy_arrays(), 0

    def should_stop(self, loss: float) -> bool:
        self._waited += 1
        if loss < self._best_loss:
            self._best_loss, self._best, self._waited = loss, self._learned.copy_arrays(), 0
        return self._waited >= self._patience

    def restore_best(self) -> None:
        with deferred_interrupts():
            self._learned.restore_arrays(self._best)
