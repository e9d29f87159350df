"""Initial weights, with a variance that keeps signals from growing or fading from layer to layer.

A layer's fan-in is the number of inputs that feed one output, and its fan-out is the number of
outputs that one input feeds. They depend on which axis is which, so `layout` is always required.

Examples:
    >>> weights = fastdl.init.he((200, 100), layout="in_out", rng=0)
    >>> round(float(weights.var()), 3)
    0.01
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from fastdl.init._draw import draw

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from fastdl._core.types import Array, Seed

__all__ = ["glorot", "he", "xavier"]

Layout = Literal["out_in", "in_out"]
Distribution = Literal["normal", "uniform"]


def xavier(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draws weights with the variance `1 / fan_in`, which suits tanh and sigmoid.

    Caffe calls this Xavier initialization. PyTorch and Keras call it LeCun initialization.

    Args:
        shape: The shape of a dense layer's or a convolution's weights.
        layout: `"out_in"` for (out, in, ...), as in PyTorch, or `"in_out"` for (..., in, out), as
            in `x @ W` and Keras.
        distribution: `"normal"`, or `"uniform"` with the same variance.
        rng: A NumPy `Generator`, or a seed for one. Each call takes one number from it.
        dtype: float32 or float64.

    Returns:
        A new array of weights, drawn with mean 0.
    """
    return draw(shape, layout, distribution, rng, dtype, fan_in_factor=1, fan_out_factor=0)


def he(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draws weights with the variance `2 / fan_in`, which suits ReLU (He et al., 2015).

    PyTorch calls this Kaiming initialization.

    Args:
        shape: The shape of a dense layer's or a convolution's weights.
        layout: `"out_in"` for (out, in, ...), as in PyTorch, or `"in_out"` for (..., in, out), as
            in `x @ W` and Keras.
        distribution: `"normal"`, or `"uniform"` with the same variance.
        rng: A NumPy `Generator`, or a seed for one. Each call takes one number from it.
        dtype: float32 or float64.

    Returns:
        A new array of weights, drawn with mean 0.
    """
    return draw(shape, layout, distribution, rng, dtype, fan_in_factor=0.5, fan_out_factor=0)


def glorot(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Draws weights with the variance `2 / (fan_in + fan_out)` (Glorot and Bengio, 2010).

    PyTorch calls this Xavier initialization.

    Args:
        shape: The shape of a dense layer's or a convolution's weights.
        layout: `"out_in"` for (out, in, ...), as in PyTorch, or `"in_out"` for (..., in, out), as
            in `x @ W` and Keras.
        distribution: `"normal"`, or `"uniform"` with the same variance.
        rng: A NumPy `Generator`, or a seed for one. Each call takes one number from it.
        dtype: float32 or float64.

    Returns:
        A new array of weights, drawn with mean 0.
    """
    return draw(shape, layout, distribution, rng, dtype, fan_in_factor=0.5, fan_out_factor=0.5)
