"""A network's loss, and the link between its last layer and the user's targets."""

from typing import Any

import numpy as np

from fastdl._core.types import Array
from fastdl.dense.inputs import Moments

CLASSIFICATION_LOSSES = ("cross_entropy", "binary_cross_entropy")
LOSSES = (*CLASSIFICATION_LOSSES, "squared_error", "poisson")


class Loss:
    """A loss on the targets as they are. src_c/dense/loss.c computes it.

    Attributes:
        gains: What multiplies each of the last layer's outputs z, if anything does.
        units: What multiplies each output's reported loss, if anything does.
        penalty_unit: What multiplies the L2 penalty, to put it in the units of the reported loss.
    """

    gains: Array | None = None
    units: Array | None = None
    penalty_unit = 1.0

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def standardize(self, y: Array) -> Array:
        """The targets as the loss takes them."""
        return y

    def predictions(self, values: Array) -> Array:
        """Turns the chain's probabilities, or its z, into what the user gets. It may overwrite."""
        return np.exp(values, out=values) if self.kind == "poisson" else values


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
        if kind == "poisson":
            self._offset = np.zeros_like(moments.mean)
            self._scale = np.where(moments.mean > 0, moments.mean, 1.0)
            gains = np.minimum(deviation / self._scale, 1)
            self.gains = np.maximum(gains, np.finfo(dtype).eps).astype(dtype)
            self.units = self._scale
            self.penalty_unit = float(np.mean(self.units * self.gains**2))
        else:
            self._offset, self._scale, self.units = moments.mean, deviation, moments.var
            self.penalty_unit = float(np.mean(self.units))
        self._fits_float32 = _float32_resolves(moments.mean, deviation)

    def standardize(self, y: Array) -> Array:
        standardized: Array = (y - self._offset) / self._scale
        return standardized

    def predictions(self, values: Array) -> Array:
        dtype = values.dtype if self._fits_float32 else np.float64
        if self.gains is not None:
            values = np.exp(values * self.gains, dtype=np.float64)
        predicted: Array = self._offset + self._scale * values
        return predicted.astype(dtype, copy=False)


def _float32_resolves(mean: Array, deviation: Array) -> bool:
    """Whether float32 holds such values to a thousandth of their deviation, with room to spare.

    It does not for timestamps, whose mean dwarfs their deviation.
    """
    precise = abs(mean) * np.finfo(np.float32).eps <= deviation / 1000
    return bool((precise & (deviation > 1e-30) & (deviation < 1e30)).all())
