"""The record of a training run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.state import check_keys
from fastdl._core.types import State

_COLUMNS = ("batch_cost", "cost", "steps", "validation_loss", "validation_accuracy")


class History:
    """Lists that grow as a network trains, over all calls of `fit`.

    Attributes:
        batch_cost: For each update, the batch's mean loss plus the L2 penalty, before the update.
        cost: For each epoch, the mean of its batch costs, weighted by the batches' sizes.
        steps: For each epoch, how many updates had been made by its end.
        validation_loss: For each epoch, the loss on the validation data, without penalty or
            dropout. It is NaN if there was no validation data.
        validation_accuracy: For each epoch, the accuracy on the validation data. It is NaN if
            there was none, and for regression.
    """

    def __init__(self) -> None:
        self.batch_cost: list[float] = []
        self.cost: list[float] = []
        self.steps: list[int] = []
        self.validation_loss: list[float] = []
        self.validation_accuracy: list[float] = []

    def plot(self, axes: Any = None) -> Any:
        """Draws the costs against the updates, and returns the axes. It needs matplotlib."""
        if axes is None:
            from matplotlib import pyplot

            _, axes = pyplot.subplots()
        updates = range(1, len(self.batch_cost) + 1)
        (line,) = axes.plot(updates, self.batch_cost, alpha=0.3, linewidth=0.7, label="batch cost")
        axes.plot(self.steps, self.cost, ".-", color=line.get_color(), label="epoch cost")
        if np.isfinite(self.validation_loss).any():
            axes.plot(self.steps, self.validation_loss, ".-", label="validation loss")
        axes.set(xlabel="updates", ylabel="cost")
        axes.legend()
        return axes

    def state_dict(self) -> State:
        return {name: np.array(getattr(self, name)) for name in _COLUMNS}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_keys(state, _COLUMNS, "the history")
        columns = {name: real_array(state[name], name).ravel().tolist() for name in _COLUMNS}
        for name, values in columns.items():
            getattr(self, name)[:] = values

    def __repr__(self) -> str:
        return f"<History of {len(self.cost)} epochs and {len(self.batch_cost)} updates>"
