"""Checks the arguments of `MLP`, and looks up those that are names."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from fastdl import init
from fastdl._kernels.arrays import float_dtype
from fastdl._kernels.permute import resolve_seed
from fastdl._kernels.scalars import flag, fraction, integer, non_negative
from fastdl._types import Array
from fastdl.mlp.network import ACTIVATIONS, LOSSES, placement
from fastdl.optim import SGD, Adam, AdamW, Momentum, RMSprop

OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Momentum, RMSprop, Adam, AdamW)}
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
    return tuple(integer(width, f"a width in {name}", 1) for width in widths)


FIXED: dict[str, Callable[[Any, str], Any]] = {
    "hidden": _widths,
    "loss": lambda value, name: _one_of(LOSSES)("squared_error" if value == "mse" else value, name),
    "activation": _one_of(ACTIVATIONS),
    "batchnorm": lambda value, _: placement(value),
    "init": _one_of(["auto", *_INITIALIZERS], functions=True),
    "optimizer": _one_of(OPTIMIZERS, functions=True),
    "optimizer_options": lambda value, _: dict(value or {}),
    "standardize": flag,
    "dtype": lambda value, _: float_dtype(value),
    "seed": lambda value, _: resolve_seed(value),
}
ADJUSTABLE: dict[str, Callable[[Any, str], Any]] = {
    "dropout": fraction,
    "l2": non_negative,
    "lr": lambda value, name: value if callable(value) else non_negative(value, name),
    "batch_size": lambda size, name: (
        size if size is None or callable(size) else integer(size, name, 1)
    ),
}


def initializer(choice: Any, activation: str) -> Callable[..., Array]:
    if choice == "auto":
        choice = "he" if activation == "relu" else "xavier"
    draw: Callable[..., Array] = choice if callable(choice) else _INITIALIZERS[choice]
    return draw
