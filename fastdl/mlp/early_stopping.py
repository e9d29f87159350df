"""Carries `MLP`'s early stopping from fit to fit, so that a split run equals a whole one."""

import math
from collections.abc import Mapping
from typing import Any

from fastdl._core.scalars import check_flag, check_integer
from fastdl._core.state import check_keys
from fastdl._core.types import State
from fastdl.dense.inference import evaluate
from fastdl.dense.inputs import Examples
from fastdl.mlp.encoding import checksum
from fastdl.mlp.state import BestEpoch, TrainingState


class EarlyStopping:
    """The best epoch so far, and what that search was run on.

    Attributes:
        data_checksums: Of the training data and of the validation data.
        settings: The adjustable settings in the latest epoch.
    """

    def __init__(self, best: BestEpoch, data_checksums: list[int], settings: State) -> None:
        self.best, self.data_checksums, self.settings = best, data_checksums, settings

    def state_dict(self) -> State:
        # A snapshot is never written to once it is made, so the state can share it.
        return {
            "loss": self.best.loss,
            "epochs_since": self.best.epochs_since,
            "is_live": self.best.is_live,
            "set_aside": self.best.set_aside,
            "data_checksums": list(self.data_checksums),
            "settings": self.settings,
        }

    @classmethod
    def from_state(cls, stored: Mapping[str, Any]) -> "EarlyStopping":
        check_keys(stored, cls(BestEpoch(), [], {}).state_dict(), "the early stopping's state")
        best = BestEpoch(float(stored["loss"]))
        best.epochs_since = check_integer(stored["epochs_since"], "epochs_since", 0)
        best.is_live = check_flag(stored["is_live"], "is_live")
        best.set_aside = stored["set_aside"]
        return cls(best, list(stored["data_checksums"]), dict(stored["settings"]))


def resume_or_start(
    earlier: EarlyStopping | None,
    state: TrainingState,
    training: Examples,
    validation: Examples,
    settings: State,
) -> EarlyStopping:
    """Goes on with the earlier search if nothing has changed, or else starts a new one."""
    data_checksums = [checksum(training), checksum(validation)]
    if earlier and earlier.data_checksums != data_checksums:
        earlier = None
    if earlier and not earlier.best.is_live:  # A checkpoint from inside a fit.
        return earlier

    live_loss = evaluate(state.network, validation)[0] if state.epoch else math.inf
    # Edited weights would show in the loss. The tolerance allows for another CPU's rounding.
    same_weights = earlier and math.isclose(live_loss, earlier.best.loss, rel_tol=1e-5)
    if earlier and same_weights and earlier.settings == settings:
        earlier.best.return_to_latest(state)
        return earlier

    best = BestEpoch()
    if state.epoch:
        best.offer(live_loss, state)
    return EarlyStopping(best, data_checksums, settings)
