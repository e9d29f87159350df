"""One call of `MLP.fit`: the policy that it gives the training loop, and the records it keeps."""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastdl._core.scalars import batch_size_at
from fastdl.data._permute import permutation
from fastdl.dense.gradients import Gradients
from fastdl.dense.inference import evaluate
from fastdl.dense.inputs import Examples
from fastdl.mlp.early_stopping import resume_or_start
from fastdl.mlp.encoding import checksum
from fastdl.mlp.fitted import Fitted
from fastdl.mlp.history import History
from fastdl.mlp.progress import ProgressBar
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.settings import Settings, adjustable_values
from fastdl.mlp.state import BestEpoch, EpochProgress
from fastdl.mlp.training import DivergenceError, EpochPlan, Steps, Trainer, check_batch_size


class Fit:
    """A `Policy` that reads the adjustable settings at the start of each epoch.

    The constructor raises if training cannot start, and changes nothing.

    Args:
        history: Returns the history to add to, which a callback may replace.
        patience: How many epochs without a new best validation loss end the fit, if any do.
    """

    def __init__(
        self,
        settings: Settings,
        fitted: Fitted,
        history: Callable[[], History],
        training: Examples,
        validation: Examples | None,
        patience: int | None,
    ) -> None:
        self._settings, self._fitted, self._state = settings, fitted, fitted.state
        self._get_history, self._history = history, history()
        self._training, self._validation, self._patience = training, validation, patience
        self._gradients = Gradients(fitted.network, training, settings.seed)
        self._rows = len(training.targets)
        weights = training.sample_weight
        weighted_rows = self._rows if weights is None else int(np.count_nonzero(weights))
        check_batch_size(fitted.network, self._batch_size_at(self._state.epoch), weighted_rows)

    def run(
        self,
        epochs: int,
        callback: Callable[[], bool] | None,
        show_progress: bool | None,
        safe_points: SafePoints,
    ) -> None:
        best = self._prepare_early_stopping(safe_points)
        trainer = Trainer(self._state, self._gradients, self, safe_points, best)
        self._bar = ProgressBar(epochs * self._rows, show_progress)
        try:
            trainer.run(0 if self.should_stop() else epochs, callback)
            if self.should_stop():
                self._fitted.early_stopping = None
        except DivergenceError:
            # The next fit should start from the best epoch, and not from the state that diverged.
            self._fitted.early_stopping = None
            raise
        finally:
            # The checksum is computed on first use, and the user may change the data after the fit.
            self._state.progress.data_checksum()
            with safe_points.training():
                self._bar.close()

    def _prepare_early_stopping(self, safe_points: SafePoints) -> BestEpoch | None:
        fitted = self._fitted
        if self._patience is None or self._validation is None:
            fitted.early_stopping = None
            return None
        with safe_points.training():
            fitted.early_stopping = resume_or_start(
                fitted.early_stopping,
                self._state,
                self._training,
                self._validation,
                adjustable_values(self._settings),
            )
            return fitted.early_stopping.best

    def plan_epoch(self) -> EpochPlan:
        settings, state = self._settings, self._state
        order = self._gradients.usable_rows(permutation(self._rows, settings.seed, state.epoch))
        batch_size = self._batch_size_at(state.epoch)
        if not self._continues_epoch(len(order)):
            state.progress = EpochProgress(len(order), functools.partial(checksum, self._training))
        state.optimizer.lr = settings.lr
        if self._fitted.early_stopping:
            self._fitted.early_stopping.settings = adjustable_values(settings)
        self._history = self._get_history()
        self._bar.update(state.progress.position + self._rows - len(order))
        # The loop divides l2 by the batch's size. A growing batch keeps the first epoch's quotient.
        l2 = settings.l2 * (batch_size / self._batch_size_at(0))
        return EpochPlan(order, batch_size, l2, settings.dropout)

    def record_steps(self, steps: Steps) -> None:
        progress, batch_cost = self._state.progress, self._history.batch_cost
        for weight, loss, penalty in zip(steps.weights, steps.losses, steps.penalties, strict=True):
            if weight:
                batch_cost.append(loss + penalty)
                progress.cost += (loss + penalty) * weight
                progress.weight += weight
        self._bar.update(sum(steps.rows))

    def record_epoch(self) -> float:
        state, history = self._state, self._history
        validation_loss = validation_accuracy = math.nan
        if self._validation is not None:
            validation_loss, validation_accuracy = evaluate(state.network, self._validation)
        cost = state.progress.cost / state.progress.weight
        history.cost.append(cost)
        history.steps.append(state.optimizer.steps + state.undone_steps)
        history.validation_loss.append(validation_loss)
        history.validation_accuracy.append(validation_accuracy)
        self._bar.describe(f"epoch {state.epoch + 1}, cost {cost:.4g}")
        return validation_loss

    def should_stop(self) -> bool:
        early_stopping = self._fitted.early_stopping
        if early_stopping is None or self._patience is None:
            return False
        return early_stopping.best.epochs_since >= self._patience

    def _batch_size_at(self, epoch: int) -> int:
        return min(batch_size_at(self._settings.batch_size or self._rows, epoch), self._rows)

    def _continues_epoch(self, rows: int) -> bool:
        """Whether an earlier fit stopped in the middle of an epoch over this same data."""
        progress = self._state.progress
        if not progress.position or progress.rows != rows:
            return False
        # A file from release 0.1.0 knows its data only by the number of rows.
        return progress.data_checksum() in (None, checksum(self._training))
