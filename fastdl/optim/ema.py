"""The exponentially weighted average."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from fastdl._core.arrays import as_floats
from fastdl._core.buffers import zeros_beside
from fastdl._core.scalars import check_below_one, check_flag, check_integer
from fastdl._core.state import check_keys, copy_into
from fastdl._core.tree import Tree
from fastdl._core.types import Array, Nested, State
from fastdl.optim._average import Averager

Result = TypeVar("Result")


class EMA:
    """The average of a number, or of a model's arrays, over about the last 1/(1 - beta) updates.

        a ← beta·a + (1 - beta)·x, from a = 0

    Args:
        beta: The weight of the old average.
        bias_correction: Whether `value` is a/(1 - betaᵗ), which undoes the pull of the start at 0.

    >>> loss = fastdl.EMA(beta=0.5)
    >>> loss.update(4.0); loss.update(1.0)
    >>> loss.value
    2.0
    """

    def __init__(self, beta: float = 0.9, *, bias_correction: bool = True) -> None:
        self._beta = check_below_one(beta, "beta")
        self._bias_correction = check_flag(bias_correction, "bias_correction")
        self._steps = 0
        self._averager: Averager | None = None
        self._busy = threading.Lock()

    @property
    def beta(self) -> float:
        return self._beta

    @property
    def bias_correction(self) -> bool:
        return self._bias_correction

    @property
    def steps(self) -> int:
        """How many updates there have been."""
        return self._steps

    @property
    def value(self) -> Nested:
        """A copy of the average, nested like the values. A number gives a float."""
        return self._alone(self._value)

    def update(self, values: Nested) -> None:
        """Takes in a number, an array, or any nesting of them, the same each time."""
        self._alone(self._update, values)

    def state_dict(self) -> State:
        """A copy of the settings, the count, the average and what rounding has left out of it."""
        return self._alone(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave. If it raises, nothing changed."""
        self._alone(self._load, state)

    def _alone(self, method: Callable[..., Result], *arguments: object) -> Result:
        if not self._busy.acquire(False):
            raise RuntimeError("this EMA is in use by another call")
        try:
            return method(*arguments)
        finally:
            self._busy.release()

    def _value(self) -> Nested:
        if self._averager is None:
            raise RuntimeError("this EMA has no value before its first update")
        arrays = self._averager._current()
        copies = [array.copy(order="K") if array.ndim else float(array) for array in arrays]
        return self._averager._tree.unflatten(copies)

    def _update(self, values: Nested) -> None:
        averager = self._averager or _new_averager(values)
        # Keeping the corrected average itself, a constant comes out exactly, whatever the dtype.
        take = 1 - self._beta
        if self._bias_correction and self._beta and self._steps:
            take /= -math.expm1((self._steps + 1) * math.log(self._beta))
        elif self._bias_correction:
            take = 1.0
        averager.move(values, take)
        self._averager, self._steps = averager, self._steps + 1

    def _state(self) -> State:
        averager = self._averager
        return {
            "beta": self._beta,
            "bias_correction": self._bias_correction,
            "steps": self._steps,
            "value": averager and self._value(),
            "residual": averager
            and averager._tree.unflatten([r.copy() for r in averager.residuals]),
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        check_keys(state, ["beta", "bias_correction", "steps", "value", "residual"])
        loaded = EMA(state["beta"], bias_correction=state["bias_correction"])
        loaded._steps = check_integer(state["steps"], "state['steps']", 0)
        if loaded._steps:
            averager = loaded._averager = self._averager or _new_averager(state["value"])
            tree, targets = averager._tree, [*averager._current(), *averager.residuals]
            values = [v for key in ("value", "residual") for v in tree.flatten(state[key], key)]
            names = tree.names("state['value']") + tree.names("state['residual']")
            copy_into(targets, values, names)
        vars(self).update(vars(loaded), _busy=self._busy)

    def __reduce__(self) -> tuple[Any, ...]:
        return EMA, (), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"EMA(beta={self._beta}, bias_correction={self._bias_correction})"


def _new_averager(example: Nested) -> Averager:
    tree = Tree(example)
    arrays: list[Array] = list(map(as_floats, tree.flatten(example, ""), tree.names("values")))
    # A number is read back as a Python float, so it keeps that many digits.
    models = [array if array.ndim else np.zeros(()) for array in arrays]
    return Averager(tree.unflatten(zeros_beside(models)), zeros_beside(models))
