"""One optimizer step on one array, for those who hold their own state.

Each function updates `param` and its state in place, and takes the keywords of its class but for
`max_grad_norm`. State starts as `np.zeros_like(param)`, and `step` counts from 1.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastdl.optim._rules import AdamRule, MomentumRule, RmspropRule, SgdRule
from fastdl.optim._step import update_one

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array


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
    """One step of `SGD`. Without momentum, `velocity` is not used and may be None."""
    rule = SgdRule(
        momentum, dampening, nesterov, lr_in_velocity, decoupled_decay, maximize, check_finite
    )
    update_one(rule, param, grad, (velocity, None, None), step, lr, weight_decay)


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
    """One step of `Momentum`."""
    rule = MomentumRule(beta, decoupled_decay, maximize, check_finite)
    update_one(rule, param, grad, (velocity, None, None), 1, lr, weight_decay)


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
    """One step of `RMSprop`. Passing `mean_grad` centres it; `momentum` needs `velocity`."""
    centered = centered or mean_grad is not None
    rule = RmspropRule(
        beta, eps, eps_inside_root, centered, momentum, lr_in_velocity,
        decoupled_decay, maximize, check_finite,
    )  # fmt: skip
    update_one(rule, param, grad, (mean_square, mean_grad, velocity), 1, lr, weight_decay)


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
    """One step of `Adam`. Passing `max_v` makes it AMSGrad.

    >>> w, m, v = np.zeros((3, 2))
    >>> fastdl.adam_update(w, [4.0, -1.0], m, v, 1, lr=0.5)
    >>> w.round(6), m
    (array([-0.5,  0.5]), array([ 0.4, -0.1]))
    """
    amsgrad = amsgrad or max_v is not None
    rule = AdamRule(
        beta1, beta2, eps, amsgrad, eps_before_correction, decoupled_decay, maximize, check_finite
    )
    update_one(rule, param, grad, (m, v, max_v), step, lr, weight_decay)
