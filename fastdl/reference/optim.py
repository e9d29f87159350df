"""The optimizers. The kernels keep this order of operations, and give the same bits.

Scalars are computed as Python floats and rounded once, to the parameter's dtype.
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
    param: Array,
    grad: ArrayLike,
    weight_decay: float,
    decoupled_decay: bool,
    maximize: bool,
    check_finite: bool,
) -> Array:
    """The gradient in the parameter's dtype, with any coupled weight decay added."""
    with np.errstate(over="ignore"):
        g = np.asarray(grad, param.dtype)
        if check_finite and not np.isfinite(g * g).all():
            raise FloatingPointError("the gradient is not finite, or its square overflows")
    g = -g if maximize else g
    if weight_decay and not decoupled_decay:
        g = g + _rounded(weight_decay, param) * param
    return g


def _accumulate(state: Array | None, decay: float, weight: float, value: Array) -> Array:
    """state ← decay·state + weight·value, with subnormal results flushed to 0."""
    if state is None:
        raise ValueError("these settings need a state array that was not given")
    result = _rounded(decay, state) * state + _rounded(weight, state) * value
    state[...] = np.where(abs(result) < np.finfo(state.dtype).tiny, 0, result)
    return state


def _descend(param: Array, rate: float, direction: Array, shrinkage: float) -> None:
    """param ← (1 - shrinkage)·param - rate·direction. The shrinkage is decoupled weight decay."""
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
    grad_weight, rate = (lr, 1.0) if momentum and lr_in_velocity else (1.0, lr)
    direction = g
    if momentum:
        if step == 1:
            direction = _accumulate(velocity, 0.0, grad_weight, g)
        else:
            direction = _accumulate(velocity, momentum, grad_weight * (1 - dampening), g)
        if nesterov:
            direction = _rounded(momentum, param) * direction + _rounded(grad_weight, param) * g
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
    _descend(
        param, lr, _accumulate(velocity, beta, 1 - beta, g), lr * weight_decay * decoupled_decay
    )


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
    second_moment = _accumulate(mean_square, beta, 1 - beta, g * g)
    if centered or mean_grad is not None:
        mean = _accumulate(mean_grad, beta, 1 - beta, g)
        second_moment = np.maximum(second_moment - mean * mean, _rounded(0, param))
    if eps_inside_root:
        direction = g / np.sqrt(second_moment + _rounded(eps, param))
    else:
        direction = g / (np.sqrt(second_moment) + _rounded(eps, param))
    grad_weight, rate = (lr, 1.0) if momentum and lr_in_velocity else (1.0, lr)
    if momentum:
        direction = _accumulate(velocity, momentum, grad_weight, direction)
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
    _accumulate(m, beta1, 1 - beta1, g)
    _accumulate(v, beta2, 1 - beta2, g * g)
    root = np.sqrt(v if max_v is None else np.maximum(max_v, v, out=max_v))
    rate = lr / (1 - beta1**step)
    root_correction = math.sqrt(1 - beta2**step)
    if eps_before_correction:
        rate *= root_correction
    else:
        root = root * _rounded(1 / root_correction, param)
    _descend(param, rate, m / (root + _rounded(eps, param)), lr * weight_decay * decoupled_decay)


def average_update(average: Array, value: Array, residual: Array | None, weight: float) -> None:
    """average ← (1 - weight)·average + weight·value. A residual keeps the rounding error."""
    error = np.zeros_like(average) if residual is None else residual
    move = error + average.dtype.type(weight) * (value - average - error)
    moved = average + move
    error[...] = move - (moved - average)
    average[...] = moved if weight < 1 else value
