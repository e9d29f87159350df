"""The stored form of a fitted `MLP`, for files and pickles. docs/mlp.md describes it."""

import copy
from collections import deque
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from fastdl._core.buffers import new_weights
from fastdl._core.scalars import check_flag, check_integer
from fastdl._core.state import check_keys, copy_for
from fastdl._core.tables import Labels
from fastdl._core.types import Array, State
from fastdl.dense.inputs import Moments
from fastdl.dense.loss import CLASSIFICATION_LOSSES
from fastdl.mlp import classes
from fastdl.mlp.early_stopping import EarlyStopping
from fastdl.mlp.encoding import Schema
from fastdl.mlp.fitted import Fitted
from fastdl.mlp.settings import Settings

VERSION = 2

_SNAPSHOT_KEYS = ("arrays", "optimizer", "epoch", "progress")
_OTHER_KEYS = ("undone_steps", "early_stopping", "input_moments", "target_moments", *Schema._fields)


def upgrade(state: State) -> State:
    """A network's whole stored state, in the current version."""
    version = state.get("version", 1)
    if version not in (1, VERSION):
        raise ValueError(
            f"the network was stored in version {version!r}, but this fastdl reads up to version "
            f"{VERSION}; a newer fastdl may read it"
        )
    if version == 1 and state["learned"] is not None:
        epochs = len(state["history"]["cost"])
        state = state | {"learned": _upgrade_version_1(state["learned"], epochs)}
    return state | {"version": VERSION}


def _upgrade_version_1(learned: State, epochs: int) -> State:
    arrays = dict(learned["arrays"])
    input_moments = arrays.pop("scaling") or None
    return learned | {
        "arrays": arrays,
        "optimizer": learned["optimizer"] | {"lr": 0.0},
        "epoch": epochs,
        "progress": learned["progress"] | {"data_checksum": None},
        "undone_steps": 0,
        "early_stopping": None,
        "input_moments": input_moments,
        "target_moments": None,  # Version 1 trained on the targets as they were, and goes on so.
        "target_columns": None,
    }


def to_stored(fitted: Fitted) -> State:
    schema, early_stopping = fitted.schema, fitted.early_stopping
    return fitted.state.snapshot() | {
        "undone_steps": fitted.state.undone_steps,
        "early_stopping": early_stopping and early_stopping.state_dict(),
        "input_moments": _copy_moments(fitted.network.input_moments),
        "target_moments": _copy_moments(fitted.target_moments),
        "columns": schema.columns and list(schema.columns),
        "target_columns": schema.target_columns and list(schema.target_columns),
        "flat_targets": schema.flat_targets,
        "classes": None if schema.classes is None else classes.to_stored(schema.classes),
    }


def optimizer_attributes(fitted: Fitted) -> State:
    """A copy of the data that a user's optimizer holds beside its `state_dict`, for pickles.

    A copied network builds its optimizer again. That restores all other attributes, such as
    functions and references to the parameters, better than copying them would.
    """
    optimizer = fitted.state.optimizer
    params = [array for group in fitted.network.params.values() for array in group]

    def is_own_data(value: object) -> bool:
        if isinstance(value, dict):
            return is_own_data(list(value.items()))
        if isinstance(value, list | tuple | set | deque):
            return all(map(is_own_data, value))
        if isinstance(value, np.ndarray):
            return not any(np.may_share_memory(value, array) for array in params)
        return value is None or isinstance(value, str | Number | np.generic | np.random.Generator)

    return {
        name: copy.deepcopy(value)
        for name, value in vars(optimizer).items()
        if name not in optimizer._declared_settings and is_own_data(value)
    }


def from_stored(stored: Mapping[str, Any], settings: Settings) -> Fitted:
    check_keys(stored, [*_SNAPSHOT_KEYS, *_OTHER_KEYS], "the network's state")
    weights = _allocate_weights(stored["arrays"]["weights"], settings)
    inputs, outputs = weights[0].shape[0], weights[-1].shape[1]
    schema = Schema(
        columns=_read_labels(stored["columns"], inputs),
        target_columns=_read_labels(stored["target_columns"], outputs),
        flat_targets=check_flag(stored["flat_targets"], "flat_targets"),
        classes=_read_classes(stored["classes"], outputs, settings.loss),
    )
    input_moments = _read_moments(stored["input_moments"], inputs)
    target_moments = _read_moments(stored["target_moments"], outputs)
    if bool(input_moments) != settings.standardize:
        raise ValueError("the inputs' mean and variance do not match the setting standardize")
    if target_moments and settings.loss in CLASSIFICATION_LOSSES:
        raise ValueError(f"the loss {settings.loss!r} cannot have standardized targets")
    fitted = Fitted(settings, schema, weights, input_moments, target_moments)

    if stored["early_stopping"] is not None:
        fitted.early_stopping = EarlyStopping.from_state(stored["early_stopping"])
        best = fitted.early_stopping.best
        if best.set_aside is not None:  # Passing it through the network checks it and copies it.
            fitted.state.restore(best.set_aside)
            best.set_aside = fitted.state.snapshot()
    fitted.state.restore({key: stored[key] for key in _SNAPSHOT_KEYS})
    fitted.state.undone_steps = check_integer(stored["undone_steps"], "undone_steps", 0)
    progress = fitted.state.progress
    if fitted.network.has_batchnorm and 0 < progress.position == progress.rows - 1:
        raise ValueError("an epoch with BatchNorm cannot have a single row left")
    return fitted


def _allocate_weights(stored: list[Array], settings: Settings) -> list[Array]:
    """Room for the stored weights, which is never much more than they take up themselves."""
    shapes = [np.shape(W) for W in stored]
    are_matrices = all(W.ndim == 2 and W.size and W.dtype.kind == "f" for W in stored)
    hidden = list(settings.hidden)
    if not (
        are_matrices
        and len(shapes) == len(hidden) + 1
        and [outputs for _, outputs in shapes[:-1]] == hidden
        and [inputs for inputs, _ in shapes[1:]] == hidden
    ):
        raise ValueError(f"weights of shapes {shapes} do not fit hidden layers of widths {hidden}")
    # The memory order decides how a product rounds, so it has to stay the same.
    return [new_weights(W.shape, settings.dtype, fortran=W.flags.f_contiguous) for W in stored]


def _copy_moments(moments: Moments | None) -> list[Array] | None:
    return None if moments is None else [moments.mean.copy(), moments.var.copy()]


def _read_moments(stored: list[Array] | None, width: int) -> Moments | None:
    if stored is None:
        return None
    mean, var = (copy_for(np.empty(width), values, "a mean or a variance") for values in stored)
    if not (np.isfinite([mean, var]).all() and (var > 0).all()):
        raise ValueError("a mean or a variance is not finite, or a variance is not above 0")
    return Moments(mean, var)


def _read_labels(stored: Labels, width: int) -> Labels:
    if stored is not None and len(stored) != width:
        raise ValueError(f"there are {len(stored)} column labels for {width} columns")
    return stored and list(stored)


def _read_classes(stored: Any, outputs: int, loss: str) -> Array | None:
    expected = outputs if loss == "cross_entropy" else 0
    count = 0 if stored is None else len(stored)
    if count != expected or getattr(stored, "ndim", 1) != 1:
        raise ValueError(f"there are {count} classes, but the network needs {expected}")
    return classes.from_stored(stored) if count else None
