"""Batch normalization (Ioffe and Szegedy, 2015), as functions.

x has 2 or more dimensions, with C features along `axis`. gamma, beta, mean and var have shape (C,),
or x's rank with ones on the other axes. Outputs keep x's memory order.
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
    """Normalizes each feature with the batch's mean and biased variance.

    For each feature::

        y = gamma·(x - mean)/√(var + eps) + beta

    Args:
        x: The batch, with 2 or more dimensions and C features. Backward reads it again, and raises
            an error if it has changed.
        gamma: The scale, 1 by default. Like beta, mean and var, it has shape (C,), or x's rank
            with ones on the other axes.
        beta: The shift, 0 by default.
        axis: The axis of the features: 1 for (N, C) and NCHW, -1 for NHWC, and 0 if each example
            is a column.
        eps: Added to the variance before its square root is taken.
        relu: Whether to apply max(y, 0) in the same pass. Backward then includes it.
        mean: A frozen mean to use in place of the batch's. Backward treats it as a constant.
        var: A frozen variance. Give both `mean` and `var`, or neither.
        out: Where to write y. It must not overlap x.

    Returns:
        y, and what backward needs. `saved.mean` and `saved.var` are the statistics, in float64.

    Examples:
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
    """Computes the gradients with respect to x, gamma and beta.

    With n values per feature, r = 1/√(var + eps) and x̂ = (x - mean)·r::

        dbeta = Σdy    dgamma = Σdy·x̂    dx = gamma·r·(dy - dbeta/n - x̂·dgamma/n)

    With frozen statistics, dx = gamma·r·dy.

    Args:
        dy: The gradient with respect to forward's y.
        saved: The second result of `batchnorm_forward`. It can be used any number of times.
        out: Where to write dx. It may be `dy` itself.

    Returns:
        dx, dgamma and dbeta, each with the shape and dtype of its array. The last two are returned
            even if forward had no gamma or beta.

    Raises:
        RuntimeError: x has changed since the forward pass.

    Examples:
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
    """Returns x normalized with the given statistics, and saves nothing for backward.

    Args:
        x: The batch, with 2 or more dimensions and C features.
        gamma: The scale, or None for 1. Like beta, mean and var, it has shape (C,), or x's rank
            with ones on the other axes.
        beta: The shift, or None for 0.
        mean: The mean of each feature.
        var: The variance of each feature.
        axis: The axis of the features.
        eps: Added to the variance before its square root is taken.
        relu: Whether to apply max(y, 0) in the same pass.
        out: Where to write the result. It may be `x` itself.

    Examples:
        >>> fastdl.batchnorm_inference([[5.0, -3.0]], None, None, [1, 1], [4, 4], eps=0, relu=True)
        array([[2., 0.]])
    """
    return inference(x, gamma, beta, mean, var, axis, eps, relu, out)
