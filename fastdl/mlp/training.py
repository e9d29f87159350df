"""The one loop of mini-batch training. A `Policy` supplies what differs between its users."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from fastdl._core.types import Array
from fastdl.dense.blas import Split, own_threads
from fastdl.dense.gradients import Gradients
from fastdl.dense.network import BATCHNORM_DECAY, Network
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.state import BestEpoch, EpochProgress, TrainingState
from fastdl.optim._elementwise import sum_of_squares


class DivergenceError(FloatingPointError, ValueError):
    """Training has produced numbers that are not finite."""


class EpochPlan(NamedTuple):
    order: Array  # The rows to train on, from `Gradients.usable_rows`.
    batch_size: int
    l2: float
    dropout: float


class Policy(Protocol):
    """Decides the order of the rows, the learning rate and when to stop, and keeps the records."""

    def plan_epoch(self) -> EpochPlan:
        """Also sets the optimizer's rate for the epoch."""

    def record_step(self, rows: int, weight: float, loss: float, penalty: float) -> None:
        """Takes the batch's cost from before its update. A batch of weight 0 was skipped."""

    def record_epoch(self) -> float:
        """Returns the validation loss, or NaN if there is none."""

    def should_stop(self) -> bool:
        """Asked after each epoch."""


class Trainer:
    """Minimizes each batch's mean loss plus (l2/2B)·Σ‖W‖², where B is the batch's total weight.

    Args:
        best: Given this, training ends at the best epoch's state, however it ends.
    """

    def __init__(
        self,
        state: TrainingState,
        gradients: Gradients,
        policy: Policy,
        safe_points: SafePoints,
        best: BestEpoch | None,
    ) -> None:
        self._state, self._gradients, self._policy = state, gradients, policy
        self._safe_points, self._best = safe_points, best

    def run(self, epochs: int, callback: Callable[[], bool] | None = None) -> bool:
        """Returns whether the policy or the callback stopped training."""
        try:
            if callback is None:
                return self._run_epochs(epochs)
            for _ in range(epochs):  # The callback gets the usual signal handlers and BLAS threads.
                policy_stopped = self._run_epochs(1)
                if callback() or policy_stopped:
                    return True
            return False
        finally:
            if self._best:
                with self._safe_points.training():
                    self._best.return_to_best(self._state)

    def _run_epochs(self, epochs: int) -> bool:
        with self._safe_points.training(), own_threads() as split:
            self._gradients.follow_replaced_arrays()
            for _ in range(epochs):
                self._pause()
                self._run_epoch(split)
                if self._policy.should_stop():
                    return True
        return False

    def _pause(self) -> None:
        if self._safe_points.pause():
            self._gradients.follow_replaced_arrays()

    def _run_epoch(self, split: Split) -> None:
        """Trains on what is left of the epoch."""
        state, plan = self._state, self._policy.plan_epoch()
        progress, rows = state.progress, len(plan.order)
        has_batchnorm = state.network.has_batchnorm
        check_batch_size(state.network, plan.batch_size, rows)
        while progress.position < rows:
            end = _batch_end(progress.position, plan.batch_size, rows, has_batchnorm)
            batch = plan.order[progress.position : end]
            weight, loss, penalty = self._step(batch, plan, split)
            progress.position = end
            self._policy.record_step(len(batch), weight, loss, penalty)
            if end < rows:  # After the last step, the epoch's records come first.
                self._pause()
        # Each step notices what the step before it broke, which leaves the last one to check.
        check_finite_params(state.network, state.optimizer.steps)
        validation_loss = self._policy.record_epoch()
        state.epoch += 1
        state.progress = EpochProgress()
        if self._best:
            self._best.offer(validation_loss, state)

    def _step(self, batch: Array, plan: EpochPlan, split: Split) -> tuple[float, float, float]:
        """Returns the batch's weight, and its loss and penalty from before the update."""
        step = self._state.optimizer.steps
        tape = self._gradients.tape_for(len(batch), plan.dropout, split)
        try:
            loss, weight = tape.run(batch, step)
            if not weight:
                return 0.0, 0.0, 0.0
            strength = plan.l2 / weight
            penalty = l2_penalty(self._state.network, strength)
            if not math.isfinite(loss + penalty):
                raise FloatingPointError(f"the cost is {loss + penalty}")
            self._update(strength)
            # This comes last, so that a schedule or an optimizer that raises changes nothing.
            tape.update_running_statistics(BATCHNORM_DECAY)
        except FloatingPointError as error:
            raise _divergence(step + 1, str(error)) from None
        return weight, loss, penalty

    def _update(self, l2_strength: float) -> None:
        optimizer, grads = self._state.optimizer, self._gradients.grads
        if not l2_strength:
            optimizer.step(grads)
            return
        coefficients = {"weights": l2_strength, "biases": 0.0, "gammas": 0.0, "betas": 0.0}
        with optimizer.l2_penalty(coefficients):
            optimizer.step(grads)


def l2_penalty(network: Network, strength: float) -> float:
    """(strength/2)·Σ‖W‖², in the units of the reported loss."""
    if not strength:
        return 0.0
    return strength / 2 * sum_of_squares(network.params["weights"]) * network.loss.penalty_unit


def check_batch_size(network: Network, batch_size: int, rows: int) -> None:
    if network.has_batchnorm and min(batch_size, rows) < 2:
        raise ValueError("BatchNorm needs more than 1 sample in a batch; use batchnorm=None")


def check_finite_params(network: Network, step: int) -> None:
    if not all(sum_of_squares(group) < math.inf for group in network.params.values()):
        raise _divergence(step, "the weights are not finite")


def _batch_end(first: int, batch_size: int, rows: int, has_batchnorm: bool) -> int:
    """Where the batch that starts at `first` ends."""
    leaves_one_row = first + batch_size == rows - 1
    if not (has_batchnorm and leaves_one_row):
        return min(first + batch_size, rows)
    # BatchNorm cannot train on one row. Two half batches keep the number of steps that schedules
    # expect, but three rows cannot be halved.
    return rows - (batch_size + 1) // 2 if batch_size > 2 else rows


def _divergence(step: int, symptom: str) -> DivergenceError:
    return DivergenceError(
        f"training diverged at step {step}: {symptom}. Start again, or from a checkpoint, with a "
        "smaller learning rate, standardized inputs and targets, BatchNorm, or max_grad_norm."
    )
