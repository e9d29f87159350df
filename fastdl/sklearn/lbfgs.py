"""The solver "lbfgs": SciPy's L-BFGS on the cost of all rows at once."""

import warnings

import numpy as np
import scipy.optimize
from sklearn.exceptions import ConvergenceWarning

from fastdl._core.types import Array
from fastdl.dense.gradients import Gradients
from fastdl.dense.network import Arrays
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.training import check_batch_size, check_finite_arrays, l2_penalty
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
        with safe_points.training():

            def cost_and_gradient(point: Array) -> tuple[float, Array]:
                safe_points.pause()
                return self._move_to(point), _flatten(self._gradients.grads)

            start = _flatten(self._network.params)
            result = scipy.optimize.minimize(
                cost_and_gradient, start, jac=True, method="L-BFGS-B", options=limits
            )
            self._move_to(result.x)  # The last point that SciPy tried may be another.
            estimator.n_iter_ = min(result.nit, estimator.max_iter)
        check_finite_arrays(self._network, estimator.n_iter_)
        if result.status:
            message = f"lbfgs failed to converge after {result.nit} iterations: {result.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=WARNING_STACKLEVEL)

    def _move_to(self, point: Array) -> float:
        """Sets the parameters, BatchNorm's statistics and the gradients, and returns the cost."""
        network, grads = self._network, self._gradients.grads
        _unflatten(point, network.params)
        chain = self._gradients.chain
        weight, loss, weight_squares = chain.forward(self._rows, 0, sums_weights=True)
        chain.backward()
        chain.update_running_statistics(decay=0.0)
        strength = self._estimator.alpha / weight
        for dW, W in zip(grads["weights"], network.params["weights"], strict=True):
            dW += strength * W
        penalty = l2_penalty(network, strength, weight_squares)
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
