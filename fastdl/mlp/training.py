"""The one loop of mini-batch training. A `Policy` supplies what differs between its users."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastdl import schedules
from fastdl._core.types import Array
from fastdl.dense._fused import take_fused_steps
from fastdl.dense.gradients import Gradients
from fastdl.dense.network import BATCHNORM_DECAY, Network
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.state import BestEpoch, EpochProgress, TrainingState
from fastdl.optim import Optimizer
from fastdl.optim._elementwise import sum_of_squares

# A compiled call takes about this many multiply-adds' worth of steps, which is some tens of
# milliseconds. Signal handlers and the progress bar wait for that long.
_WORK_PER_CALL = 2**31
# A step of even the smallest network takes as long as this many multiply-adds.
_MIN_STEP_WORK = 2**18


class DivergenceError(FloatingPointError, ValueError):
    """Training has produced numbers that are not finite."""


class EpochPlan(NamedTuple):
    order: Array  # The rows to train on, from `Gradients.usable_rows`.
    batch_size: int
    l2: float
    dropout: float


class Steps(NamedTuple):
    """Some consecutive batches, with their costs from before their updates."""

    rows: list[int]
    weights: list[float]  # A batch of weight 0 was skipped, and its costs are 0.
    losses: list[float]
    penalties: list[float]


class Policy(Protocol):
    """Decides the order of the rows, the learning rate and when to stop, and keeps the records."""

    def plan_epoch(self) -> EpochPlan:
        """Also sets the optimizer's rate for the epoch."""

    def record_steps(self, steps: Steps) -> None:
        """Its results must not depend on how an epoch's steps are grouped."""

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
            for _ in range(epochs):  # The callback gets the usual signal handlers.
                policy_stopped = self._run_epochs(1)
                if callback() or policy_stopped:
                    return True
            return False
        finally:
            if self._best:
                with self._safe_points.training():
                    self._best.return_to_best(self._state)

    def _run_epochs(self, epochs: int) -> bool:
        with self._safe_points.training():
            for _ in range(epochs):
                self._safe_points.pause()
                self._run_epoch()
                if self._policy.should_stop():
                    return True
        return False

    def _run_epoch(self) -> None:
        """Trains on what is left of the epoch."""
        state, plan = self._state, self._policy.plan_epoch()
        check_batch_size(state.network, plan.batch_size, len(plan.order))
        edges = _batch_edges(state.progress.position, plan, state.network.has_batchnorm)
        edges = self._take_fused_steps(plan, edges)
        for first, end in itertools.pairwise(edges.tolist()):
            weight, loss, weight_squares = self._take_step(plan.order[first:end], plan)
            self._record(plan, [end - first], [weight], [loss], [weight_squares])
        # A weight that is not finite shows in the next step's cost, but the last step has no next.
        check_finite_arrays(state.network, state.optimizer.steps)
        validation_loss = self._policy.record_epoch()
        state.epoch += 1
        state.progress = EpochProgress()
        if self._best:
            self._best.offer(validation_loss, state)

    def _take_fused_steps(self, plan: EpochPlan, edges: Array) -> Array:
        """Goes as far as the compiled loop can, and returns the edges of the batches left over."""
        optimizer, chain = self._state.optimizer, self._gradients.chain
        if _runs_users_code(optimizer):
            return edges
        steps_per_call = _steps_per_call(self._state.network, plan.batch_size)
        while len(edges) > 1:
            offered = edges[: steps_per_call + 1]
            costs = take_fused_steps(chain, optimizer, plan.order, offered, plan.l2, plan.dropout)
            taken = len(costs)
            self._record(plan, (edges[1 : taken + 1] - edges[:taken]).tolist(), *costs.T.tolist())
            edges = edges[taken:]
            if taken < len(offered) - 1:
                break
        return edges

    def _take_step(self, batch: Array, plan: EpochPlan) -> tuple[float, float, float]:
        """Stores the gradients for the optimizer's `step`. Returns what `Chain.forward` does."""
        chain, step = self._gradients.chain, self._state.optimizer.steps
        cost = weight, loss, weight_squares = chain.forward(batch, step, plan.dropout, plan.l2 > 0)
        if not weight:
            return cost
        strength = plan.l2 / weight
        total = loss + l2_penalty(self._state.network, strength, weight_squares)
        if not math.isfinite(total):
            raise _divergence(step + 1, f"the cost is {total}")
        chain.backward()
        try:
            self._update(strength)
        except FloatingPointError as error:
            raise _divergence(step + 1, str(error)) from None
        # This comes last, so that a schedule or an optimizer that raises changes nothing.
        chain.update_running_statistics(BATCHNORM_DECAY)
        return cost

    def _record(
        self,
        plan: EpochPlan,
        rows: list[int],
        weights: list[float],
        losses: list[float],
        weight_squares: list[float],
    ) -> None:
        """Records the steps just taken, and then offers a safe point."""
        network, progress = self._state.network, self._state.progress
        penalties = [
            l2_penalty(network, plan.l2 / weight, squares) if squares else 0.0
            for weight, squares in zip(weights, weight_squares, strict=True)
        ]
        progress.position += sum(rows)
        self._policy.record_steps(Steps(rows, weights, losses, penalties))
        # After the last step, the epoch's records come first.
        if progress.position < len(plan.order):
            self._safe_points.pause()

    def _update(self, l2_strength: float) -> None:
        optimizer = self._state.optimizer
        # A user's `step` may edit the containers, but the chain writes into what its own hold.
        grads = {name: list(group) for name, group in self._gradients.grads.items()}
        if not l2_strength:
            optimizer.step(grads)
            return
        coefficients = {"weights": l2_strength, "biases": 0.0, "gammas": 0.0, "betas": 0.0}
        with optimizer.l2_penalty(coefficients):
            optimizer.step(grads)


def l2_penalty(network: Network, strength: float, weight_squares: float) -> float:
    """(strength/2)·Σ‖W‖², in the units of the reported loss."""
    return strength / 2 * weight_squares * network.loss.penalty_unit


def check_batch_size(network: Network, batch_size: int, rows: int) -> None:
    if network.has_batchnorm and min(batch_size, rows) < 2:
        raise ValueError("BatchNorm needs more than 1 sample in a batch; use batchnorm=None")


def check_finite_arrays(network: Network, step: int) -> None:
    for name, group in (network.params | network.statistics).items():
        if not sum_of_squares(group) < math.inf:
            raise _divergence(step, f"the {name} are not finite")


def _batch_edges(first: int, plan: EpochPlan, has_batchnorm: bool) -> Array:
    """The positions in the order at which batches start, from `first` on, and then its end."""
    rows, batch_size = len(plan.order), plan.batch_size
    edges = np.append(np.arange(first, rows, batch_size), rows)
    # BatchNorm cannot train on one row. Two half batches keep the number of steps that schedules
    # expect, but three rows cannot be halved.
    if has_batchnorm and len(edges) > 2 and edges[-2] == rows - 1:
        if batch_size == 2:
            return np.delete(edges, -2)
        edges[-2] = rows - (batch_size + 1) // 2
    return edges


def _runs_users_code(optimizer: Optimizer) -> bool:
    """Such code may look at the run or change it, so it must be called in its own step."""
    has_own_step = type(optimizer).step is not Optimizer.step or "step" in vars(optimizer)
    return has_own_step or schedules.to_state(optimizer.lr) is None


def _steps_per_call(network: Network, batch_size: int) -> int:
    weights = sum(inputs * units for inputs, units in itertools.pairwise(network.widths))
    # A step has three products. The update costs about as much as 16 more rows.
    return max(1, _WORK_PER_CALL // (3 * weights * (batch_size + 16) + _MIN_STEP_WORK))


def _divergence(step: int, symptom: str) -> DivergenceError:
    return DivergenceError(
        f"training diverged at step {step}: {symptom}. Start again, or from a checkpoint, with a "
        "smaller learning rate, standardized inputs and targets, BatchNorm, or max_grad_norm."
    )
