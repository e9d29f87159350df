"""Folds a trained BatchNorm into the weights before it, so that inference need not run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastdl import caffe
from fastdl._core.arrays import as_floats
from fastdl.init import Layout
from fastdl.init._draw import weight_axes
from fastdl.norm._batchnorm import inference
from fastdl.norm.layer import BatchNorm

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array


def fold_batchnorm(
    weight: ArrayLike,
    bias: ArrayLike | None,
    layer: BatchNorm | caffe.BatchNorm | Sequence[caffe.BatchNorm | caffe.Scale],
    *,
    layout: Layout,
) -> tuple[Array, Array]:
    """A new weight and bias that do the work of the old ones followed by `layer` in inference.

    A layer's fused ReLU cannot be folded: apply it to the new output.

    Args:
        weight: Of a dense layer or a convolution.
        bias: Of shape (out,), or weight's rank with ones elsewhere, which the new bias keeps.
            None for none.
        layer: A `BatchNorm`, or Caffe's `(BatchNorm, Scale)`, or Caffe's `BatchNorm` alone.
        layout: "out_in" for weights of shape (out, in, ...), or "in_out" for (..., in, out).

    >>> bn = fastdl.BatchNorm(1, eps=0)
    >>> bn.running_mean, bn.running_var = [6.0], [4.0]
    >>> fastdl.fold_batchnorm([[8.0], [2.0]], None, bn, layout="in_out")
    (array([[4.],
           [1.]]), array([-3.]))
    """
    gamma, beta, mean, var, eps = _affine_map(layer)
    weight = as_floats(weight, "weight")
    _, axis = weight_axes(weight.ndim, layout)
    if weight.shape[axis] != len(mean):
        raise ValueError(
            f"weight, of shape {weight.shape} in layout {layout!r}, has {weight.shape[axis]} "
            f"outputs, but the layer has {len(mean)} features"
        )
    bias = None if bias is None else as_floats(bias, "bias")
    if bias is not None and not bias.size == max(bias.shape, default=0) == len(mean):
        raise ValueError(f"bias has shape {bias.shape}, but weight has {len(mean)} outputs")
    return fold_arrays(weight, bias, axis, gamma, beta, mean, var, eps)


def fold_arrays(
    weight: Array,
    bias: Array | None,
    axis: int,
    gamma: Array | None,
    beta: Array | None,
    mean: Array,
    var: Array,
    eps: float,
) -> tuple[Array, Array]:
    """The weight, scaled along `axis`, and what BatchNorm makes of the bias."""
    zeros = np.zeros(len(mean), weight.dtype)
    row = zeros[None] if bias is None else bias.reshape(1, -1)
    shift = inference(row, gamma, beta, mean, var, 1, eps, False, None)
    scaled = inference(weight, gamma, None, zeros, var, axis, eps, False, None)
    return scaled, shift[0] if bias is None else shift.reshape(bias.shape)


def _affine_map(layer: object) -> tuple[Array | None, Array | None, Array, Array, float]:
    match layer:
        case BatchNorm():
            return *layer._affine_map(), layer.eps
        case caffe.BatchNorm():
            return None, None, layer.mean, layer.var, layer.eps
        case (caffe.BatchNorm() as norm, caffe.Scale() as scale):
            return (
                scale.gamma,
                scale.beta if scale.bias_term else None,
                norm.mean,
                norm.var,
                norm.eps,
            )
    raise TypeError(f"layer must be a BatchNorm, or Caffe's (BatchNorm, Scale), not {layer!r}")
