"""Folds a trained BatchNorm into the weights before it, so that inference need not run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastdl._core.arrays import as_floats
from fastdl.init import Layout
from fastdl.init._draw import weight_axes
from fastdl.norm._batchnorm import inference
from fastdl.norm.base import AffineMap, Layer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array


def fold_batchnorm(
    weight: ArrayLike, bias: ArrayLike | None, layer: Layer | Sequence[Layer], *, layout: Layout
) -> tuple[Array, Array]:
    """Returns a new weight and bias that do the work of the old ones and of the layer after them.

    The layer is taken as it is in inference. Its ReLU, if it has one, cannot be folded: apply that
    to the new output yourself.

    Args:
        weight: The weight of a dense layer or a convolution.
        bias: Its bias, or None if it has none. The shape is (out,), or has the weight's rank with
            ones on the other axes. The new bias has the same shape.
        layer: A `BatchNorm`, a `caffe.BatchNorm`, or the pair `(caffe.BatchNorm, caffe.Scale)`.
        layout: "out_in" for weights of shape (out, in, ...), or "in_out" for (..., in, out).

    Examples:
        >>> bn = fastdl.BatchNorm(1, eps=0)
        >>> bn.running_mean, bn.running_var = [6.0], [4.0]
        >>> fastdl.fold_batchnorm([[8.0], [2.0]], None, bn, layout="in_out")
        (array([[4.],
               [1.]]), array([-3.]))
    """
    gamma, beta, mean, var, eps = _affine_map(layer)
    if mean is None or var is None:
        raise _not_foldable(layer)
    weight = as_floats(weight, "weight")
    _, axis = weight_axes(weight.ndim, layout)
    outputs = weight.shape[axis]
    if outputs != len(mean):
        raise ValueError(
            f"weight, of shape {weight.shape} in layout {layout!r}, has {outputs} outputs, "
            f"but the layer has {len(mean)} features"
        )
    if bias is not None:
        bias = as_floats(bias, "bias")
        if bias.size != outputs or outputs not in bias.shape:
            raise ValueError(f"bias has shape {bias.shape}, but weight has {outputs} outputs")
    zeros = np.zeros(len(mean), weight.dtype)
    if bias is None:
        bias = zeros
    new_bias = inference(bias.reshape(1, -1), gamma, beta, mean, var, axis=1, eps=eps)
    new_weight = inference(weight, gamma, beta=None, mean=zeros, var=var, axis=axis, eps=eps)
    return new_weight, new_bias.reshape(bias.shape)


def _affine_map(layer: object) -> AffineMap:
    match layer:
        case Layer():
            return layer._affine_map()
        case (Layer() as first, Layer() as second):
            norm, scale = first._affine_map(), second._affine_map()
            if norm.gamma is None and scale.mean is None:
                return norm._replace(gamma=scale.gamma, beta=scale.beta)
    raise _not_foldable(layer)


def _not_foldable(layer: object) -> TypeError:
    return TypeError(f"layer must be a BatchNorm, or Caffe's (BatchNorm, Scale), not {layer!r}")
