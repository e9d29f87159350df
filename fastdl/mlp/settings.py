"""The settings of `MLP`: their checks, what their names stand for, and their stored form."""

import functools
from collections.abc import Callable, Iterable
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
from fastdl._core.settings import Configurable, Setting, one_of, optional
from fastdl._core.types import Array, State
from fastdl.data._permute import resolve_seed
from fastdl.dense.loss import LOSSES
from fastdl.dense.network import ACTIVATIONS, Arrays, check_placement, check_precision
from fastdl.optim import SGD, Adam, AdamW, Momentum, Optimizer, RMSprop

_OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Momentum, RMSprop, Adam, AdamW)}
_INITIALIZERS: dict[str, Callable[..., Array]] = {
    "he": init.he,
    "xavier": init.xavier,
    "glorot": init.glorot,
    "he_uniform": functools.partial(init.he, distribution="uniform"),
    "xavier_uniform": functools.partial(init.xavier, distribution="uniform"),
    "glorot_uniform": functools.partial(init.glorot, distribution="uniform"),
    "zeros": lambda shape, dtype, **_: np.zeros(shape, dtype),
}
# The settings that may be schedules.
_SCHEDULED = ("lr", "batch_size")


def _check_widths(hidden: Any, name: str) -> tuple[int, ...]:
    widths = hidden if isinstance(hidden, Iterable) else [hidden]
    return tuple(check_integer(width, f"a width in {name}", 1) for width in widths)


def _check_loss(value: Any, name: str) -> str:
    loss: str = one_of(LOSSES)("squared_error" if value == "mse" else value, name)
    return loss


class Settings(Configurable):
    """`MLP` inherits these, and documents them."""

    hidden = Setting(_check_widths, fixed=True)
    loss = Setting(_check_loss, fixed=True)
    activation = Setting(one_of(ACTIVATIONS), fixed=True)
    batchnorm = Setting(check_placement, fixed=True)
    init = Setting(one_of(["auto", *_INITIALIZERS], or_function=True), fixed=True)
    optimizer = Setting(one_of(_OPTIMIZERS, or_function=True), fixed=True)
    optimizer_options = Setting(lambda options, _: dict(options or {}), fixed=True)
    standardize = Setting(check_flag, fixed=True)
    dtype = Setting(lambda dtype, _: float_dtype(dtype), fixed=True)
    precision = Setting(check_precision, fixed=True)
    seed = Setting(lambda seed, _: resolve_seed(seed), fixed=True)
    dropout = Setting(check_below_one)
    l2 = Setting(check_non_negative)
    lr = Setting(check_rate)
    batch_size = Setting(optional(check_batch_size))


def initializer(settings: Settings) -> Callable[..., Array]:
    choice = settings.init
    if choice == "auto":
        choice = "he" if settings.activation == "relu" else "xavier"
    draw: Callable[..., Array] = choice if callable(choice) else _INITIALIZERS[choice]
    return draw


def new_optimizer(settings: Settings, params: Arrays) -> Optimizer:
    make = settings.optimizer if callable(settings.optimizer) else _OPTIMIZERS[settings.optimizer]
    optimizer = make(params, settings.lr, **settings.optimizer_options)
    if not isinstance(optimizer, Optimizer) or optimizer.params is not params:
        raise TypeError("optimizer must return a fastdl optimizer of the very params it is given")
    return optimizer


def adjustable_values(settings: Settings) -> State:
    """The settings that can be assigned, as plain data. A user's own function counts as None."""
    names = ("dropout", "l2", *_SCHEDULED)
    return {name: schedules.to_state(getattr(settings, name)) for name in names}


def to_stored(values: State, optimizer: Optimizer | None) -> State:
    """The settings' values without functions. `optimizer` is the one that a fit made, if any."""
    stored = values | {"dtype": values["dtype"].name}
    for name in _SCHEDULED:
        stored[name] = schedules.to_state(values[name])
        if stored[name] is None and callable(values[name]):
            raise TypeError(
                f"{name} is a function that cannot be stored; use fastdl.schedules, or assign a "
                f"number to {name} before saving"
            )
    if optimizer is not None:  # These two functions have run, and their results are stored.
        if callable(values["init"]):
            stored["init"] = "auto"
        if callable(values["optimizer"]):
            stored |= {"optimizer": _name_of(optimizer), "optimizer_options": {}}
    return stored


def from_stored(stored: State) -> State:
    return stored | {name: schedules.from_state(stored[name]) for name in _SCHEDULED}


def _name_of(optimizer: Optimizer) -> str:
    for name, kind in _OPTIMIZERS.items():
        if type(optimizer) is kind:
            return name
    raise TypeError(
        f"the optimizer is a {type(optimizer).__name__}, which save cannot store; use pickle"
    )
