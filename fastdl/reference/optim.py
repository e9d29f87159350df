"""The optimizers. The kernels keep this order of operations, and give the same bits.

Scalars are worked out as Python floats and rounded once, to the parameter's dtype.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array


def _rounded(scalar: float, like: Array) -> Array:
    return np.asarray(scalar, like.dtype)


def _gradient(
    param: Array, grad: ArrayLike, decay: float, decoupled: bool, maximize: bool, check: bool
) -> Array:
    with np.errstate(over="ignore"):
        g = np.asarray(grad, param.dtype)
        if check and not np.isfinite(g * g).all():
            raise FloatingPointError("the gradient is not finite, or its square overflows")
    g = -g if maximize else g
    return g + _rounded(decay, param) * param if decay and not decoupled else g


def _blend(state: Array | None, keep: float, take: float, value: Array) -> Array:
    """state ← keep·state + take·value, with subnormal results flushed to 0."""
    if state is None:
        raise ValueError("these settings need a state array that was not given")
    blended = _rounded(keep, state) * state + _rounded(take, state) * value
    state[...] = np.where(abs(blended) < np.finfo(state.dtype).tiny, 0, blended)
    return state


def _descend(param: Array, rate: float, direction: Array, shrinkage: float) -> None:
    param[...] = _rounded(1 - shrinkage, param) * param - _rounded(rate, param) * direction


def sgd_update(
    param: Array,
    grad: ArrayLike,
    velocity: Array | None,
    step: int,
    *,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    nesterov: bool = False,
    lr_in_velocity: bool = False,
    weight_decay: float = 0.0,
    decoupled_decay: bool = False,
    maximize: bool = False,
    check_finite: bool = True,
) -> None:
    g = _gradient(param, grad, weight_decay, decoupled_decay, maximize, check_finite)
    gain, rate = (lr, 1.0) if momentum and lr_in_velocity else (1.0, lr)
    direction = g
    if momentum:
        keep, take = (0.0, gain) if step == 1 else (momentum, gain * (1 - dampening))
        direction = _blend(velocity, keep, take, g)
        if nesterov:
            direction = _rounded(momentum, param) * direction + _rounded(gain, param) * g
    _descend(param, rate, direction, lr * weight_decay * decoupled_decay)


def momentum_update(
    param: Array,
    grad: ArrayLike,
    velocity: Array,
    *,
    lr: float,
    beta: float = 0.9,
    weight_decay: float = 0.0,
    decoupled_decay: bool = False,
    maximize: bool = False,
    check_finite: bool = True,
) -> None:
    g = _gradient(param, grad, weight_decay, decoupled_decay, maximize, check_finite)
    _descend(param, lr, _blend(velocity, beta, 1 - beta, g), lr * weight_decay * decoupled_decay)


def rmsprop_update(
    param: Array,
    grad: ArrayLike,
    mean_square: Array,
    *,
    lr: float,
    beta: float = 0.9,
    eps: float = 1e-8,
    eps_inside_root: bool = True,
    centered: bool = False,
    momentum: float = 0.0,
    lr_in_velocity: bool = False,
    mean_grad: Array | None = None,
    velocity: Array | None = None,
    weight_decay: float = 0.0,
    decoupled_decay: bool = False,
    maximize: bool = False,
    check_finite: bool = True,
) -> None:
    g = _gradient(param, grad, weight_decay, decoupled_decay, maximize, check_finite)
    spread = _blend(mean_square, beta, 1 - beta, g * g)
    if centered or mean_grad is not None:
        mean = _blend(mean_grad, beta, 1 - beta, g)
        spread = np.maximum(spread - mean * mean, _rounded(0, param))
    floor = _rounded(eps, param)
    direction = g / (np.sqrt(spread + floor) if eps_inside_root else np.sqrt(spread) + floor)
    gain, rate = (lr, 1.0) if momentum and lr_in_velocity else (1.0, lr)
    if momentum:
        direction = _blend(velocity, momentum, gain, direction)
    _descend(param, rate, direction, lr * weight_decay * decoupled_decay)


def adam_update(
    param: Array,
    grad: ArrayLike,
    m: Array,
    v: Array,
    step: int,
    *,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    amsgrad: bool = False,
    eps_before_correction: bool = False,
    max_v: Array | None = None,
    weight_decay: float = 0.0,
    decoupled_decay: bool = False,
    maximize: bool = False,
    check_finite: bool = True,
) -> None:
    if amsgrad and max_v is None:
        raise ValueError("amsgrad needs max_v")
    g = _gradient(param, grad, weight_decay, decoupled_decay, maximize, check_finite)
    _blend(m, beta1, 1 - beta1, g)
    _blend(v, beta2, 1 - beta2, g * g)
    root = np.sqrt(v if max_v is None else np.maximum(max_v, v, out=max_v))
    rate, root_correction = lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
    if eps_before_correction:
        rate *= root_correction
    else:
        root = root * _rounded(1 / root_correction, param)
    _descend(param, rate, m / (root + _rounded(eps, param)), lr * weight_decay * decoupled_decay)


def average_update(average: Array, value: Array, residual: Array | None, take: float) -> None:
    """average ← (1 - take)·average + take·value. A residual keeps what rounding drops."""
    kept = np.zeros_like(average) if residual is None else residual
    move = kept + average.dtype.type(take) * (value - average - kept)
    mean = average + move
    kept[...] = move - (mean - average)
    average[...] = mean if take < 1 else value
