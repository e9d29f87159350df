"""Checks the arguments of `MLP`, looks up those that are names, and makes them storable."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from fastdl import init, schedules
from fastdl._core.arrays import float_dtype
from fastdl._core.scalars import (
    check_batch_size,
    check_below_one,
    check_flag,
    check_integer,
    check_non_negative,
    check_rate,
)
from fastdl._core.settings import optional
from fastdl._core.types import Array, State
from fastdl.data._permute import resolve_seed
from fastdl.dense.network import ACTIVATIONS, LOSSES, placement
from fastdl.optim import SGD, Adam, AdamW, Momentum, Optimizer, RMSprop

OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Momentum, RMSprop, Adam, AdamW)}
_SCHEDULED = ("lr", "batch_size")
_DISTRIBUTIONS: dict[str, init.Distribution] = {"": "normal", "_uniform": "uniform"}
_INITIALIZERS: dict[str, Callable[..., Array]] = {
    f"{draw.__name__}{suffix}": functools.partial(draw, distribution=distribution)
    for draw in (init.he, init.xavier, init.glorot)
    for suffix, distribution in _DISTRIBUTIONS.items()
} | {"zeros": lambda shape, dtype, **_: np.zeros(shape, dtype)}


def _one_of(choices: Collection[str], functions: bool = False) -> Callable[[Any, str], Any]:
    def check(value: Any, name: str) -> Any:
        if (isinstance(value, str) and value in choices) or (functions and callable(value)):
            return value
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    return check


def _widths(hidden: Any, name: str) -> tuple[int, ...]:
    widths = hidden if isinstance(hidden, Iterable) else [hidden]
    return tuple(check_integer(width, f"a width in {name}", 1) for width in widths)


FIXED: dict[str, Callable[[Any, str], Any]] = {
    "hidden": _widths,
    "loss": lambda value, name: _one_of(LOSSES)("squared_error" if value == "mse" else value, name),
    "activation": _one_of(ACTIVATIONS),
    "batchnorm": lambda value, _: placement(value),
    "init": _one_of(["auto", *_INITIALIZERS], functions=True),
    "optimizer": _one_of(OPTIMIZERS, functions=True),
    "optimizer_options": lambda value, _: dict(value or {}),
    "standardize": check_flag,
    "dtype": lambda value, _: float_dtype(value),
    "seed": lambda value, _: resolve_seed(value),
}
ADJUSTABLE: dict[str, Callable[[Any, str], Any]] = {
    "dropout": check_below_one,
    "l2": check_non_negative,
    "lr": check_rate,
    "batch_size": optional(check_batch_size),
}


def initializer(choice: Any, activation: str) -> Callable[..., Array]:
    if choice == "auto":
        choice = "he" if activation == "relu" else "xavier"
    draw: Callable[..., Array] = choice if callable(choice) else _INITIALIZERS[choice]
    return draw


def to_stored(settings: State, optimizer: Optimizer | None) -> State:
    """The settings without functions. `optimizer` is the one that a fit has made, if any."""
    stored = settings | {"dtype": settings["dtype"].name}
    for name in _SCHEDULED:
        stored[name] = schedules.to_state(settings[name])
        if stored[name] is None and callable(settings[name]):
            raise TypeError(f"{name} is a function that cannot be stored; use fastdl.schedules")
    if optimizer is not None:  # The functions have done their work, and the state has its result.
        if callable(settings["init"]):
            stored["init"] = "auto"
        if callable(settings["optimizer"]):
            stored |= {"optimizer": _name_of(optimizer), "optimizer_options": {}}
    return stored


def from_stored(stored: State) -> State:
    return stored | {name: schedules.from_state(stored[name]) for name in _SCHEDULED}


def _name_of(optimizer: Optimizer) -> str:
    for name, kind in OPTIMIZERS.items():
        if type(optimizer) is kind:
            return name
    raise TypeError(f"the optimizer is a {type(optimizer).__name__}, which cannot be stored")
