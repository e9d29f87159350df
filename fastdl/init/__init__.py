"""Initial weights, drawn with a variance that keeps signals from growing or fading by layer.

Every function takes:
    shape: Of a dense layer's weights or a convolution's.
    layout: "out_in" for (out, in, ...), as in PyTorch, or "in_out" for (..., in, out), as in
        `x @ W` and Keras. It is never guessed.
    distribution: "normal", or "uniform" with the same variance.
    rng: A `Generator`, or a seed for one. A call takes one number from it.
    dtype: float32 or float64.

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
    """Variance 1/fan_in, for tanh and sigmoid. Caffe calls it Xavier; PyTorch and Keras, LeCun."""
    return draw(1, 0, shape, layout, distribution, rng, dtype)


def he(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Variance 2/fan_in, for ReLU (He et al., 2015). PyTorch calls it Kaiming."""
    return draw(0.5, 0, shape, layout, distribution, rng, dtype)


def glorot(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Variance 2/(fan_in + fan_out) (Glorot and Bengio, 2010). PyTorch calls it Xavier."""
    return draw(0.5, 0.5, shape, layout, distribution, rng, dtype)
