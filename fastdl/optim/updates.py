"""One optimizer step on one array, for programs that hold their own state.

Each function updates `param` and its state in place. It takes the settings of the corresponding
optimizer class, except for `max_grad_norm`.
"""

# The rules get their arguments by position, because keywords would slow the update of a small
# array by a few percent. Each variable has the name of the argument that it fills.

from __future__ import annotations

from typing import TYPE_CHECKING

from fastdl.optim._rules import AdamRule, MomentumRule, RmspropRule, SgdRule
from fastdl.optim._single import update_one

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
    """Takes one step of `SGD`, updating `param` and `velocity` in place.

    Args:
        param: The float32 or float64 array to update.
        grad: Its gradient, of the same shape.
        velocity: The state, which starts as `np.zeros_like(param)`. Without momentum it is not
            used, and may be None.
        step: The number of this step, counting from 1.
        lr: The learning rate.
        momentum: The weight of the old velocity.
        dampening: The fraction of each gradient that is left out of the velocity.
        nesterov: Whether to use Nesterov's momentum.
        lr_in_velocity: Whether the velocity accumulates lr·grad instead of grad, as in Keras.
        weight_decay: The strength λ of weight decay.
        decoupled_decay: Whether to decay by w ← (1 - lr·λ)·w, instead of by g ← g + λ·w.
        maximize: Whether to ascend the gradient instead of descending it.
        check_finite: Whether to raise `FloatingPointError`, with nothing written, if the gradient
            is not finite or its square overflows.
    """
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
    """Takes one step of `Momentum`, updating `param` and `velocity` in place.

    Args:
        param: The float32 or float64 array to update.
        grad: Its gradient, of the same shape.
        velocity: The moving average of the gradients. It starts as `np.zeros_like(param)`.
        lr: The learning rate.
        beta: The weight of the old velocity.
        weight_decay: The strength λ of weight decay.
        decoupled_decay: Whether to decay by w ← (1 - lr·λ)·w, instead of by g ← g + λ·w.
        maximize: Whether to ascend the gradient instead of descending it.
        check_finite: Whether to raise `FloatingPointError`, with nothing written, if the gradient
            is not finite or its square overflows.
    """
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
    """Takes one step of `RMSprop`, updating `param` and its state in place.

    Args:
        param: The float32 or float64 array to update.
        grad: Its gradient, of the same shape.
        mean_square: The average of the squared gradients. It starts as `np.zeros_like(param)`.
        lr: The learning rate.
        beta: The weight of the old averages.
        eps: A small number that prevents division by zero.
        eps_inside_root: Whether to divide by √(s + eps). False divides by √s + eps, like PyTorch.
        centered: Whether to divide by the gradients' standard deviation. It needs `mean_grad`.
        momentum: The weight of the old velocity. Above 0, it needs `velocity`.
        lr_in_velocity: Whether the velocity accumulates the learning rate too, as in Keras.
        mean_grad: The average of the gradients, from zeros. Passing it turns `centered` on.
        velocity: The state for `momentum`. It starts as `np.zeros_like(param)`.
        weight_decay: The strength λ of weight decay.
        decoupled_decay: Whether to decay by w ← (1 - lr·λ)·w, instead of by g ← g + λ·w.
        maximize: Whether to ascend the gradient instead of descending it.
        check_finite: Whether to raise `FloatingPointError`, with nothing written, if the gradient
            is not finite or its square overflows.
    """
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
    """Takes one step of `Adam`, updating `param` and its state in place.

    Args:
        param: The float32 or float64 array to update.
        grad: Its gradient, of the same shape.
        m: The moving average of the gradients. It starts as `np.zeros_like(param)`.
        v: The moving average of their squares. It starts as `np.zeros_like(param)`.
        step: The number of this step, counting from 1.
        lr: The learning rate.
        beta1: The weight of the old `m`.
        beta2: The weight of the old `v`.
        eps: A small number that prevents division by zero.
        amsgrad: Whether to divide by the largest `v` so far. It needs `max_v`.
        eps_before_correction: Whether `eps` is added before the bias correction, as in Keras.
        max_v: The largest `v` so far, from zeros. Passing it turns `amsgrad` on.
        weight_decay: The strength λ of weight decay.
        decoupled_decay: Whether to decay by w ← (1 - lr·λ)·w, instead of by g ← g + λ·w.
        maximize: Whether to ascend the gradient instead of descending it.
        check_finite: Whether to raise `FloatingPointError`, with nothing written, if the gradient
            is not finite or its square overflows.

    Examples:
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
