"""scikit-learn's order of rows, learning rates and stopping rule, as a policy for our loop.

Random numbers are drawn in its order, so that one `random_state` gives the same run in both.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastdl._core.types import Array
from fastdl.dense.gradients import Gradients
from fastdl.dense.network import Arrays, Network
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.state import BestEpoch, TrainingState
from fastdl.mlp.training import EpochPlan, Steps, Trainer, check_batch_size
from fastdl.optim import SGD, Adam, Optimizer

# One of our estimators. The policy reads its arguments, and fills in its fitted attributes.
Estimator = Any

_AUTO_BATCH_SIZE = 200
_MIN_ADAPTIVE_RATE = 1e-6
# Points a warning at the user's call of `fit`.
WARNING_STACKLEVEL = 4


def new_optimizer(estimator: Estimator, params: Arrays) -> Optimizer:
    if estimator.solver == "sgd":
        return SGD(
            params,
            estimator.learning_rate_init,
            momentum=estimator.momentum,
            nesterov=estimator.nesterovs_momentum,
            lr_in_velocity=True,
        )
    return Adam(
        params,
        estimator.learning_rate_init,
        beta1=estimator.beta_1,
        beta2=estimator.beta_2,
        eps=estimator.epsilon,
        eps_before_correction=True,
    )


def reported_loss(network: Network, loss: float) -> float:
    """scikit-learn descends on the sum of the targets' squared errors, but reports their mean."""
    return loss / network.widths[-1] if network.loss.kind == "squared_error" else loss


class StochasticFit:
    """One call of `fit` or `partial_fit`, with the solver "adam" or "sgd".

    Args:
        rows: The rows to train on.
        validation_score: Scores the network on the other rows, if there is early stopping.
    """

    def __init__(
        self,
        estimator: Estimator,
        state: TrainingState,
        gradients: Gradients,
        rows: Array,
        random: np.random.RandomState,
        validation_score: Callable[[], float] | None,
    ) -> None:
        self._estimator, self._state, self._gradients = estimator, state, gradients
        self._order, self._random = gradients.usable_rows(rows), random
        self._validation_score = validation_score
        self._training_rows = len(rows)
        is_auto = estimator.batch_size == "auto"
        self._batch_size = _AUTO_BATCH_SIZE if is_auto else estimator.batch_size
        check_batch_size(state.network, self._batch_size, len(self._order))

    def run(self, safe_points: SafePoints, *, one_epoch: bool) -> None:
        estimator = self._estimator
        if estimator.batch_size != "auto" and estimator.batch_size > self._training_rows:
            message = f"batch_size is clipped to the {self._training_rows} samples"
            warnings.warn(message, stacklevel=WARNING_STACKLEVEL)
        estimator.n_iter_ = 0
        best = BestEpoch(-estimator.best_validation_score_) if self._validation_score else None
        trainer = Trainer(self._state, self._gradients, self, safe_points, best)
        try:
            converged = trainer.run(1 if one_epoch else estimator.max_iter)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=WARNING_STACKLEVEL)
            return
        if not (converged or one_epoch):
            message = (
                f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached "
                "before convergence."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=WARNING_STACKLEVEL)

    def plan_epoch(self) -> EpochPlan:
        estimator = self._estimator
        if estimator.shuffle:
            self._order = self._order[self._random.permutation(len(self._order))]
        return EpochPlan(self._order, self._batch_size, estimator.alpha, estimator.dropout)

    def record_steps(self, steps: Steps) -> None:
        network, progress = self._state.network, self._state.progress
        for rows, loss, penalty in zip(steps.rows, steps.losses, steps.penalties, strict=True):
            progress.cost += (reported_loss(network, loss) + penalty) * rows

    def record_epoch(self) -> float:
        estimator, rows = self._estimator, len(self._order)
        estimator.n_iter_ += 1
        estimator.t_ += rows
        estimator.loss_ = self._state.progress.cost / rows
        estimator.loss_curve_.append(estimator.loss_)
        self._print(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        if estimator.solver == "sgd" and estimator.learning_rate == "invscaling":
            slowdown = (estimator.t_ + 1) ** estimator.power_t
            self._state.optimizer.lr = estimator.learning_rate_init / slowdown

        if self._validation_score is None:
            self._count_improvement(estimator.best_loss_ - estimator.loss_)
            estimator.best_loss_ = min(estimator.best_loss_, estimator.loss_)
            return math.nan
        score = self._validation_score()
        estimator.validation_scores_.append(score)
        self._print(f"Validation score: {score:f}")
        self._count_improvement(score - estimator.best_validation_score_)
        estimator.best_validation_score_ = max(estimator.best_validation_score_, score)
        return -score

    def should_stop(self) -> bool:
        """With an adaptive rate, it lowers the rate in place of stopping for as long as it can."""
        estimator, optimizer = self._estimator, self._state.optimizer
        if estimator._stalled <= estimator.n_iter_no_change:
            return False
        reason = f"No gain above tol={estimator.tol} in {estimator._stalled} epochs."
        is_adaptive = estimator.solver == "sgd" and estimator.learning_rate == "adaptive"
        if not is_adaptive or optimizer.current_lr <= _MIN_ADAPTIVE_RATE:
            self._print(f"{reason} Stopping.")
            return True
        optimizer.lr = optimizer.current_lr / 5
        estimator._stalled = 0
        self._print(f"{reason} Setting the learning rate to {optimizer.current_lr:g}.")
        return False

    def _count_improvement(self, gain: float) -> None:
        estimator = self._estimator
        estimator._stalled = estimator._stalled + 1 if gain < estimator.tol else 0

    def _print(self, text: str) -> None:
        if self._estimator.verbose:
            print(text)
