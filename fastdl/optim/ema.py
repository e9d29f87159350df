"""The exponential moving average."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastdl._core.scalars import check_integer
from fastdl._core.state import Change, apply_changes, check_keys, copy_into
from fastdl._core.types import Nested, State
from fastdl.optim._average import Averager


class EMA:
    """The average of a number, or of a model's arrays, over about the last 1/(1 - beta) updates.

    Each update computes::

        a ← beta·a + (1 - beta)·x, starting from a = 0

    Args:
        beta: The weight of the old average.
        bias_correction: Whether `value` is a/(1 - betaᵗ) after t updates, which removes the bias
            toward the starting value of 0.

    Examples:
        >>> loss = fastdl.EMA(beta=0.5)
        >>> loss.update(4.0)
        >>> loss.update(1.0)
        >>> loss.value
        2.0
    """

    def __init__(self, beta: float = 0.9, *, bias_correction: bool = True) -> None:
        self._averager = Averager(beta, bias_correction)

    @property
    def beta(self) -> float:
        """The weight of the old average."""
        return self._averager.beta

    @property
    def bias_correction(self) -> bool:
        """Whether `value` is corrected for the start at 0."""
        return self._averager.bias_correction

    @property
    def steps(self) -> int:
        """How many updates there have been."""
        return self._averager.steps

    @property
    def value(self) -> Nested:
        """A copy of the average, nested like the values. The average of a number is a float."""
        steps, value, _ = self._averager.snapshot(with_residuals=False)
        if not steps:
            raise RuntimeError("this EMA has no value before its first update")
        return value

    def update(self, values: Nested) -> None:
        """Moves the average toward new values. If it raises, nothing has changed.

        Args:
            values: A number, an array, or any nesting of them, with the same shapes each time.
        """
        self._averager.update(values)

    def state_dict(self) -> State:
        """A copy of the settings, the count of updates, the average and its rounding error."""
        averager = self._averager
        steps, value, residual = averager.snapshot(with_residuals=True)
        return {
            "beta": averager.beta,
            "bias_correction": averager.bias_correction,
            "steps": steps,
            "value": value,
            "residual": residual,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in a state, settings included. If it raises, nothing has changed.

        Args:
            state: What `state_dict` gave. If this average has had an update, the shapes must match.
        """
        apply_changes(self._plan_load(state))

    def _plan_load(self, state: Mapping[str, Any]) -> list[Change]:
        example = self._averager._params if self.steps else None
        return [partial(vars(self).update, _averager=_averager_from(state, example))]

    def __getstate__(self) -> State:
        attributes = {name: value for name, value in vars(self).items() if name != "_averager"}
        return EMA.state_dict(self) | {"attributes": attributes}

    def __setstate__(self, pickled: State) -> None:
        state = dict(pickled)
        vars(self).update(state.pop("attributes", {}))  # Release 0.1.0 did not pickle them.
        self._averager = _averager_from(state, example=None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(beta={self.beta}, bias_correction={self.bias_correction})"


def _averager_from(state: Mapping[str, Any], example: Nested | None) -> Averager:
    """An averager with this state, and with the shapes and dtypes of `example` if there is one."""
    check_keys(state, ["beta", "bias_correction", "steps", "value", "residual"])
    averager = Averager(state["beta"], state["bias_correction"])
    averager.steps = check_integer(state["steps"], "state['steps']", 0)
    if averager.steps:
        averager.allocate(state["value"] if example is None else example)
        tree = averager._tree
        for key, targets in [("value", averager._current()), ("residual", averager.residuals)]:
            root = f"state[{key!r}]"
            copy_into(targets, tree.flatten(state[key], root), tree.names(root))
    return averager
