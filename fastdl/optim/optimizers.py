"""The optimizers. `Optimizer` documents the arguments that they share."""

from fastdl._core.settings import Setting
from fastdl._core.types import Nested, Rate
from fastdl.optim._rules import AdamRule, MomentumRule, RmspropRule, SgdRule
from fastdl.optim.base import Optimizer, setting


class SGD(Optimizer):
    """Gradient descent, with the momentum of PyTorch and optax.

    Each step computes::

        v ← momentum·v + (1 - dampening)·g     (v = g at the first step)
        w ← w - lr·v                           (Nesterov: w - lr·(g + momentum·v))

    Args:
        params: The arrays to update. `Optimizer` describes this and the shared keyword arguments.
        lr: The learning rate, or a function from the step count to the rate.
        momentum: The weight of the old velocity. At 0 there is no velocity, and no dampening.
        dampening: The share of each gradient that is left out of the velocity.
        nesterov: Whether to use Nesterov's momentum (Sutskever et al., 2013).
        lr_in_velocity: Whether the velocity accumulates lr·g, as in Keras, scikit-learn and
            Caffe. The two forms differ only when the rate changes.

    Examples:
        >>> w = np.zeros(1)
        >>> opt = fastdl.SGD(w, lr=1.0, momentum=0.9)
        >>> opt.step([1.0])
        >>> opt.step([1.0])
        >>> w
        array([-2.9])
    """

    _rule_type = SgdRule
    _formula_name = "SGD"

    momentum: Setting[float] = setting()
    dampening: Setting[float] = setting()
    nesterov: Setting[bool] = setting()
    lr_in_velocity: Setting[bool] = setting()

    def __init__(
        self,
        params: Nested,
        lr: Rate,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        lr_in_velocity: bool = False,
        weight_decay: Nested = 0.0,
        decoupled_decay: bool = False,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum=momentum,
            dampening=dampening,
            nesterov=nesterov,
            lr_in_velocity=lr_in_velocity,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            max_grad_norm=max_grad_norm,
            maximize=maximize,
            check_finite=check_finite,
        )


class Momentum(Optimizer):
    """Descent along the moving average of the gradients.

    Each step computes::

        v ← beta·v + (1 - beta)·g
        w ← w - lr·v

    What most frameworks call momentum is `SGD(momentum=...)`, whose steps are 1/(1 - beta) times
    as long.

    Args:
        params: The arrays to update. `Optimizer` describes this and the shared keyword arguments.
        lr: The learning rate, or a function from the step count to the rate.
        beta: The weight of the old average.

    Examples:
        >>> w = np.zeros(1)
        >>> fastdl.Momentum(w, lr=1.0).step([1.0])
        >>> w
        array([-0.1])
    """

    _rule_type = MomentumRule
    _formula_name = "Momentum"

    beta: Setting[float] = setting()

    def __init__(
        self,
        params: Nested,
        lr: Rate,
        *,
        beta: float = 0.9,
        weight_decay: Nested = 0.0,
        decoupled_decay: bool = False,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            beta=beta,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            max_grad_norm=max_grad_norm,
            maximize=maximize,
            check_finite=check_finite,
        )


class RMSprop(Optimizer):
    """Descent scaled by the root of the gradients' mean square (Tieleman and Hinton, 2012).

    Each step computes::

        s ← beta·s + (1 - beta)·g²
        w ← w - lr·g/√(s + eps)

    Args:
        params: The arrays to update. `Optimizer` describes this and the shared keyword arguments.
        lr: The learning rate, or a function from the step count to the rate.
        beta: The weight of the old mean square.
        eps: A small number that keeps the divisor above 0.
        eps_inside_root: Whether to divide by √(s + eps). PyTorch and Caffe divide by √s + eps.
        centered: Whether to replace s by s - a², with a the moving average of g (Graves, 2013).
        momentum: The weight of the old velocity, which accumulates the scaled gradient.
        lr_in_velocity: Whether the velocity accumulates the rate too, as in Keras and optax.

    Examples:
        >>> w = np.zeros(1)
        >>> fastdl.RMSprop(w, lr=0.1, beta=0.75).step([3.0])
        >>> w.round(6)
        array([-0.2])
    """

    _rule_type = RmspropRule
    _formula_name = "RMSprop"

    beta: Setting[float] = setting()
    eps: Setting[float] = setting()
    eps_inside_root: Setting[bool] = setting()
    centered: Setting[bool] = setting()
    momentum: Setting[float] = setting()
    lr_in_velocity: Setting[bool] = setting()

    def __init__(
        self,
        params: Nested,
        lr: Rate = 1e-3,
        *,
        beta: float = 0.9,
        eps: float = 1e-8,
        eps_inside_root: bool = True,
        centered: bool = False,
        momentum: float = 0.0,
        lr_in_velocity: bool = False,
        weight_decay: Nested = 0.0,
        decoupled_decay: bool = False,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            beta=beta,
            eps=eps,
            eps_inside_root=eps_inside_root,
            centered=centered,
            momentum=momentum,
            lr_in_velocity=lr_in_velocity,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            max_grad_norm=max_grad_norm,
            maximize=maximize,
            check_finite=check_finite,
        )


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as in PyTorch and optax.

    Each step computes::

        m ← beta1·m + (1 - beta1)·g      c₁ = 1 - beta1ᵗ
        v ← beta2·v + (1 - beta2)·g²     c₂ = 1 - beta2ᵗ
        w ← w - lr·(m/c₁)/(√(v/c₂) + eps)

    Args:
        params: The arrays to update. `Optimizer` describes this and the shared keyword arguments.
        lr: The learning rate, or a function from the step count to the rate.
        beta1: The weight of the old average of the gradients, m.
        beta2: The weight of the old average of their squares, v.
        eps: A small number that keeps the divisor above 0.
        amsgrad: Whether to divide by the largest v so far (Reddi et al., 2018).
        eps_before_correction: Whether to subtract lr·(√c₂/c₁)·m/(√v + eps), as Keras,
            scikit-learn and Caffe do.

    Examples:
        >>> params = {"W": np.ones(2, np.float32), "b": np.zeros(1, np.float32)}
        >>> opt = fastdl.Adam(params, lr=0.25)
        >>> opt.step({"W": [2.0, -5.0], "b": None})
        >>> params["W"].round(6)
        array([0.75, 1.25], dtype=float32)
    """

    _rule_type = AdamRule
    _formula_name = "Adam"

    beta1: Setting[float] = setting()
    beta2: Setting[float] = setting()
    eps: Setting[float] = setting()
    amsgrad: Setting[bool] = setting()
    eps_before_correction: Setting[bool] = setting()

    def __init__(
        self,
        params: Nested,
        lr: Rate = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        amsgrad: bool = False,
        eps_before_correction: bool = False,
        weight_decay: Nested = 0.0,
        decoupled_decay: bool = False,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            amsgrad=amsgrad,
            eps_before_correction=eps_before_correction,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            max_grad_norm=max_grad_norm,
            maximize=maximize,
            check_finite=check_finite,
        )


class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter, 2019).

    Each step first shrinks the weights: w ← (1 - lr·weight_decay)·w. It takes the arguments of
    `Adam`, and differs only in the defaults of `weight_decay` and `decoupled_decay`.

    Examples:
        >>> params = {"W": np.ones(1), "b": np.ones(1)}
        >>> opt = fastdl.AdamW(params, lr=0.5, weight_decay={"W": 0.1, "b": 0.0})
        >>> opt.step({"W": [0.0], "b": [0.0]})
        >>> params
        {'W': array([0.95]), 'b': array([1.])}
    """

    def __init__(
        self,
        params: Nested,
        lr: Rate = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        amsgrad: bool = False,
        eps_before_correction: bool = False,
        weight_decay: Nested = 0.01,
        decoupled_decay: bool = True,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        check_finite: bool = True,
    ) -> None:
        super().__init__(
            params,
            lr,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            amsgrad=amsgrad,
            eps_before_correction=eps_before_correction,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            max_grad_norm=max_grad_norm,
            maximize=maximize,
            check_finite=check_finite,
        )
