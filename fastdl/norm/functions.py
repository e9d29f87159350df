"""Batch normalization (Ioffe and Szegedy, 2015), as functions.

x has any shape of 2 or more dimensions, with C features along `axis`. gamma, beta, mean and var
have shape (C,), or x's rank with ones elsewhere. Outputs keep x's memory order. Forward saves the
statistics, copies of gamma and beta, and a reference to x; backward recomputes the rest.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fastdl.norm._batchnorm import Saved, backward, forward, inference

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array

__all__ = ["Saved", "batchnorm_backward", "batchnorm_forward", "batchnorm_inference"]


def batchnorm_forward(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    out: Array | None = None,
) -> tuple[Array, Saved]:
    """y = gamma·(x - mean)/√(var + eps) + beta, with the batch's mean and biased variance.

    Args:
        x: The batch. It must stay unchanged until backward.
        gamma: The scale, 1 by default.
        beta: The shift, 0 by default.
        axis: The axis of the features. With one example per column it is 0 here, and 1 in
            `Batches`.
        relu: Whether to apply max(y, 0) in the same pass. Backward then includes it.
        mean: With `var`, frozen statistics to use instead, which backward treats as constants.
        out: Where to write y. It must not overlap x.

    Returns:
        y, and what backward needs. `saved.mean` and `saved.var` are the statistics, in float64.

    >>> y, saved = fastdl.batchnorm_forward([[1.0, 10.0], [3.0, 30.0]], eps=0)
    >>> y
    array([[-1., -1.],
           [ 1.,  1.]])
    >>> saved.mean, saved.var
    (array([ 2., 20.]), array([  1., 100.]))
    """
    return forward(x, gamma, beta, axis, eps, relu, mean, var, out)


def batchnorm_backward(
    dy: ArrayLike, saved: Saved, *, out: Array | None = None
) -> tuple[Array, Array, Array]:
    """The gradients dx, dgamma and dbeta, from the gradient for forward's y.

    With n values per feature, r = 1/√(var + eps) and x̂ = (x - mean)·r:

        dbeta = Σdy    dgamma = Σdy·x̂    dx = gamma·r·(dy - dbeta/n - x̂·dgamma/n)

    With frozen statistics, dx = gamma·r·dy. Each result has the shape and dtype of its array, and
    dgamma and dbeta are returned even where forward had no gamma or beta. `out` takes dx, and may
    be `dy` itself.

    >>> _, saved = fastdl.batchnorm_forward([[1.0], [3.0]], [2.0], mean=[0], var=[4], eps=0)
    >>> dx, dgamma, dbeta = fastdl.batchnorm_backward([[1.0], [1.0]], saved)
    >>> dx.ravel(), dgamma, dbeta
    (array([1., 1.]), array([2.]), array([2.]))
    """
    return backward(dy, saved, out)


def batchnorm_inference(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    out: Array | None = None,
) -> Array:
    """`batchnorm_forward` with given statistics and nothing saved. `out` may be `x` itself.

    >>> fastdl.batchnorm_inference([[5.0, -3.0]], None, None, [1, 1], [4, 4], eps=0, relu=True)
    array([[2., 0.]])
    """
    return inference(x, gamma, beta, mean, var, axis, eps, relu, out)
