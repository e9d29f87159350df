"""scikit-learn's solvers and stopping rules, over a `Descent`.

Random numbers are drawn in its order, so that one `random_state` gives the same run in both.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from fastdl._core.state import copy_into
from fastdl._core.types import Array
from fastdl.dense.blas import Cuts, own_threads
from fastdl.dense.network import Arrays
from fastdl.mlp.descent import Descent
from fastdl.mlp.interrupts import deferred_interrupts
from fastdl.optim import SGD, Adam, Optimizer

# An estimator of ours, whose fitted attributes the solvers fill.
Estimator = Any


def new_optimizer(estimator: Estimator, params: Arrays) -> Optimizer:
    lr = estimator.learning_rate_init
    if estimator.solver == "sgd":
        momentum, nesterov = estimator.momentum, estimator.nesterovs_momentum
        return SGD(params, lr, momentum=momentum, nesterov=nesterov, lr_in_velocity=True)
    beta1, beta2, eps = estimator.beta_1, estimator.beta_2, estimator.epsilon
    return Adam(params, lr, beta1=beta1, beta2=beta2, eps=eps, eps_before_correction=True)


def _reported(descent: Descent, loss: float) -> float:
    """scikit-learn descends on the sum of the targets' squared errors, but reports their mean."""
    network = descent.network
    return loss / len(network.params["biases"][-1]) if network.loss == "squared_error" else loss


def run_lbfgs(estimator: Estimator, descent: Descent) -> None:
    params = [array for group in descent.network.params.values() for array in group]
    grads = [array for group in descent.grads.values() for array in group]
    ends = np.cumsum([array.size for array in params])
    rows = descent.begin_epoch(np.arange(descent.rows))
    descent.batch_end(0, len(rows), len(rows))  # Refuses BatchNorm on one row.

    def cost_and_gradient(point: Array) -> tuple[float, Array]:
        for array, values in zip(params, np.split(point, ends[:-1]), strict=True):
            array[...] = values.reshape(array.shape)
        loss, penalty = descent.full_gradient(rows, estimator.alpha, cuts)
        estimator.loss_ = _reported(descent, loss) + penalty
        return loss + penalty, _flat(grads)

    limits = {"maxiter": estimator.max_iter, "maxfun": estimator.max_fun, "gtol": estimator.tol}
    with own_threads() as cuts:
        result = scipy.optimize.minimize(
            cost_and_gradient, _flat(params), jac=True, method="L-BFGS-B", options=limits
        )
        cost_and_gradient(result.x)  # Leaves the weights and BatchNorm's statistics at the result.
    estimator.n_iter_ = min(result.nit, estimator.max_iter)
    descent.check_weights(estimator.n_iter_)
    if result.status:
        message = f"lbfgs failed to converge after {result.nit} iterations: {result.message}"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def _flat(arrays: list[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


class StochasticRun:
    """One call of `fit` or `partial_fit`. `score` gives the validation score, if there is one."""

    def __init__(
        self,
        estimator: Estimator,
        descent: Descent,
        optimizer: Optimizer,
        score: Callable[[], float] | None,
    ) -> None:
        self._estimator, self._descent, self._optimizer = estimator, descent, optimizer
        self._score = score
        self._arrays = descent.network.params | descent.network.statistics
        self._best = copy.deepcopy(self._arrays) if score else None

    def run(self, rows: Array, random: np.random.RandomState, incremental: bool) -> None:
        estimator = self._estimator
        size = 200 if estimator.batch_size == "auto" else estimator.batch_size
        if estimator.batch_size != "auto" and size > len(rows):
            warnings.warn(f"batch_size is clipped to the {len(rows)} samples", stacklevel=4)
        estimator.n_iter_, rows = 0, self._descent.begin_epoch(rows)
        try:
            with deferred_interrupts() as allow_interrupt, own_threads() as cuts:
                for _ in range(estimator.max_iter):
                    rows = rows[random.permutation(len(rows))] if estimator.shuffle else rows
                    self._epoch(rows, size, cuts, allow_interrupt)
                    if self._should_stop() or incremental:
                        break
                else:
                    message = (
                        f"Stochastic Optimizer: Maximum iterations ({estimator.max_iter}) reached "
                        "before convergence."
                    )
                    warnings.warn(message, ConvergenceWarning, stacklevel=4)
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=4)
        for name, group in (self._best or {}).items():
            copy_into(self._arrays[name], group, [name] * len(group))
        self._descent.check_weights(self._optimizer.steps)

    def _epoch(
        self, rows: Array, size: int, cuts: Cuts, allow_interrupt: Callable[[], None]
    ) -> None:
        estimator, descent, total, first = self._estimator, self._descent, 0.0, 0
        while first < len(rows):
            allow_interrupt()
            batch = rows[first : descent.batch_end(first, size, len(rows))]
            loss, penalty, _ = descent.step(self._optimizer, batch, estimator.alpha, cuts)
            total += (_reported(descent, loss) + penalty) * len(batch)
            first += len(batch)
        estimator.n_iter_, estimator.t_ = estimator.n_iter_ + 1, estimator.t_ + len(rows)
        estimator.loss_ = total / len(rows)
        estimator.loss_curve_.append(estimator.loss_)
        self._say(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}")
        if estimator.solver == "sgd" and estimator.learning_rate == "invscaling":
            self._optimizer.lr = (
                estimator.learning_rate_init / (estimator.t_ + 1) ** estimator.power_t
            )

    def _gain(self) -> float:
        """By how much this epoch beat the best so far, which it then updates."""
        estimator = self._estimator
        if self._score is None:
            gain = float(estimator.best_loss_ - estimator.loss_)
            estimator.best_loss_ = min(estimator.best_loss_, estimator.loss_)
            return gain
        score = self._score()
        estimator.validation_scores_.append(score)
        self._say(f"Validation score: {score:f}")
        gain = float(score - estimator.best_validation_score_)
        if gain > 0:
            estimator.best_validation_score_, self._best = score, copy.deepcopy(self._arrays)
        return gain

    def _should_stop(self) -> bool:
        estimator, rate = self._estimator, self._optimizer.current_lr
        estimator._stalled = estimator._stalled + 1 if self._gain() < estimator.tol else 0
        if estimator._stalled <= estimator.n_iter_no_change:
            return False
        stalled = f"No gain above tol={estimator.tol} in {estimator._stalled} epochs."
        if estimator.solver != "sgd" or estimator.learning_rate != "adaptive" or rate <= 1e-6:
            self._say(f"{stalled} Stopping.")
            return True
        self._optimizer.lr, estimator._stalled = rate / 5, 0
        self._say(f"{stalled} Setting the learning rate to {rate / 5:g}.")
        return False

    def _say(self, text: str) -> None:
        if self._estimator.verbose:
            print(text)
