"""The solver "lbfgs": SciPy's L-BFGS on the cost of all rows at once."""

import warnings

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from fastdl._core.types import Array
from fastdl.dense.blas import Split, own_threads
from fastdl.dense.gradients import Gradients
from fastdl.dense.network import Arrays
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.training import check_batch_size, check_finite_params, l2_penalty
from fastdl.sklearn.policy import WARNING_STACKLEVEL, Estimator, reported_loss


class LbfgsFit:
    """One call of `fit`. SciPy sees all parameters as one flat float64 vector."""

    def __init__(self, estimator: Estimator, gradients: Gradients) -> None:
        self._estimator, self._gradients, self._network = estimator, gradients, gradients.network
        self._rows = gradients.usable_rows(np.arange(len(gradients.examples.targets)))
        check_batch_size(self._network, len(self._rows), len(self._rows))

    def run(self, safe_points: SafePoints) -> None:
        estimator = self._estimator
        limits = {"maxiter": estimator.max_iter, "maxfun": estimator.max_fun, "gtol": estimator.tol}
        with safe_points.training(), own_threads() as split:

            def cost_and_gradient(point: Array) -> tuple[float, Array]:
                safe_points.pause()
                return self._move_to(point, split), _flatten(self._gradients.grads)

            start = _flatten(self._network.params)
            result = scipy.optimize.minimize(
                cost_and_gradient, start, jac=True, method="L-BFGS-B", options=limits
            )
            self._move_to(result.x, split)  # The last point that SciPy tried may be another.
            estimator.n_iter_ = min(result.nit, estimator.max_iter)
        check_finite_params(self._network, estimator.n_iter_)
        if result.status:
            message = f"lbfgs failed to converge after {result.nit} iterations: {result.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=WARNING_STACKLEVEL)

    def _move_to(self, point: Array, split: Split) -> float:
        """Sets the parameters, BatchNorm's statistics and the gradients, and returns the cost."""
        network, grads = self._network, self._gradients.grads
        _unflatten(point, network.params)
        tape = self._gradients.tape_for(len(self._rows), dropout=0.0, split=split)
        loss, weight = tape.run(self._rows, step=0)
        tape.update_running_statistics(decay=0.0)
        strength = self._estimator.alpha / weight
        for dW, W in zip(grads["weights"], network.params["weights"], strict=True):
            dW += strength * W
        penalty = l2_penalty(network, strength)
        self._estimator.loss_ = reported_loss(network, loss) + penalty
        return loss + penalty


def _flatten(arrays: Arrays) -> Array:
    pieces = [array.ravel() for group in arrays.values() for array in group]
    return np.concatenate(pieces, dtype=np.float64)


def _unflatten(point: Array, arrays: Arrays) -> None:
    start = 0
    for group in arrays.values():
        for array in group:
            array[...] = point[start : start + array.size].reshape(array.shape)
            start += array.size
