"""A network's loss, and the link between its last layer and the user's targets."""

from typing import Any

import numpy as np

from fastdl._core.types import Array
from fastdl.dense import _activations as kernels
from fastdl.dense.inputs import Moments

CLASSIFICATION_LOSSES = ("cross_entropy", "binary_cross_entropy")
LOSSES = (*CLASSIFICATION_LOSSES, "squared_error", "poisson")


class Loss:
    """A loss on the targets as they are. Its methods take z, the last layer's linear output."""

    # What the L2 penalty is multiplied by, to be in the units of the reported loss.
    penalty_unit = 1.0

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def standardize(self, y: Array) -> Array:
        """The targets as `value_and_gradient` takes them."""
        return y

    def value_and_gradient(
        self, z: Array, targets: Array, weights: Array | None, scale: float
    ) -> float:
        """Returns scale·Σ weight·loss over the rows, and overwrites z with the gradient."""
        return kernels.loss_and_gradient(z, targets, weights, self.kind, scale)

    def prediction_dtype(self, network_dtype: np.dtype[Any]) -> np.dtype[Any]:
        return network_dtype

    def predict(self, z: Array) -> Array:
        """The probabilities or the predicted values. It may overwrite z."""
        if self.kind == "cross_entropy":
            kernels.softmax(z)
        elif self.kind == "binary_cross_entropy":
            kernels.activate(z, None, "sigmoid")
        elif self.kind == "poisson":
            np.exp(z, out=z)
        return z


class StandardizedLoss(Loss):
    """A regression loss for which z has a mean near 0 and a deviation near 1, in any units of y.

        squared error    prediction = mean + deviation·z
        Poisson          prediction = mean·exp(gain·z), with gain = min(deviation/mean, 1)

    Training descends on the loss of the standardized targets, so each column counts equally and
    no setting depends on the units. Reported losses are converted back to the units of y.
    """

    def __init__(self, kind: str, moments: Moments, dtype: np.dtype[Any]) -> None:
        super().__init__(kind)
        self.moments = moments
        deviation = np.sqrt(moments.var)
        self._gains: Array | None = None
        if kind == "poisson":
            self._offset = np.zeros_like(moments.mean)
            self._scale = np.where(moments.mean > 0, moments.mean, 1.0)
            gains = np.minimum(deviation / self._scale, 1)
            self._gains = np.maximum(gains, np.finfo(dtype).eps).astype(dtype)
            self._units = self._scale
            self.penalty_unit = float(np.mean(self._units * self._gains**2))
        else:
            self._offset, self._scale, self._units = moments.mean, deviation, moments.var
            self.penalty_unit = float(np.mean(self._units))
        self._fits_float32 = _float32_resolves(moments.mean, deviation)

    def standardize(self, y: Array) -> Array:
        standardized: Array = (y - self._offset) / self._scale
        return standardized

    def value_and_gradient(
        self, z: Array, targets: Array, weights: Array | None, scale: float
    ) -> float:
        return kernels.loss_and_gradient(
            z, targets, weights, self.kind, scale, self._gains, self._units
        )

    def prediction_dtype(self, network_dtype: np.dtype[Any]) -> np.dtype[Any]:
        return network_dtype if self._fits_float32 else np.dtype(np.float64)

    def predict(self, z: Array) -> Array:
        standardized = z if self._gains is None else np.exp(z * self._gains, dtype=np.float64)
        values: Array = self._offset + self._scale * standardized
        return values


def _float32_resolves(mean: Array, deviation: Array) -> bool:
    """Whether float32 holds such values to a thousandth of their deviation, with room to spare.

    It does not for timestamps, whose mean dwarfs their deviation.
    """
    precise = abs(mean) * np.finfo(np.float32).eps <= deviation / 1000
    return bool((precise & (deviation > 1e-30) & (deviation < 1e30)).all())
