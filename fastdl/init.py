"""Initial weights, drawn with a variance that keeps signals from growing or fading by layer.

Every function takes:
    shape: Of a dense layer's weights or a convolution's.
    layout: "out_in" for (out, in, ...), as in PyTorch, or "in_out" for (..., in, out), as in
        `x @ W` and Keras. It is never guessed.
    distribution: "normal", or "uniform" with the same variance.
    rng: A `Generator`, or a seed for one.
    dtype: float32 or float64.

>>> weights = fastdl.init.he((200, 100), layout="in_out", rng=0)
>>> round(float(weights.var()), 3)
0.01
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from fastdl._kernels.arrays import float_dtype
from fastdl._kernels.scalars import integer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from fastdl._types import Array, Seed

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
    return _draw(lambda fan_in, _: fan_in, shape, layout, distribution, rng, dtype)


def he(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Variance 2/fan_in, for ReLU (He et al., 2015). PyTorch calls it Kaiming."""
    return _draw(lambda fan_in, _: fan_in / 2, shape, layout, distribution, rng, dtype)


def glorot(
    shape: Sequence[int],
    *,
    layout: Layout,
    distribution: Distribution = "normal",
    rng: Seed = None,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Variance 2/(fan_in + fan_out) (Glorot and Bengio, 2010). PyTorch calls it Xavier."""
    return _draw(lambda *fans: sum(fans) / 2, shape, layout, distribution, rng, dtype)


def weight_axes(ndim: int, layout: Layout) -> tuple[int, int]:
    """The axes of a weight array's inputs and outputs."""
    if layout not in ("out_in", "in_out"):
        raise ValueError(f'layout must be "out_in" or "in_out", not {layout!r}')
    if ndim < 2:
        raise ValueError(f"weights have 2 or more dimensions, not {ndim}; biases start at 0")
    return (1, 0) if layout == "out_in" else (ndim - 2, ndim - 1)


def _draw(
    inverse_variance: Callable[[int, int], float],
    shape: Sequence[int],
    layout: Layout,
    distribution: Distribution,
    rng: Seed,
    dtype: DTypeLike,
) -> Array:
    lengths = shape if isinstance(shape, Iterable) else [shape]
    shape = [integer(length, "a length in shape", 1) for length in lengths]
    inputs, outputs = weight_axes(len(shape), layout)
    size, dtype = math.prod(shape), float_dtype(dtype)
    variance = 1 / inverse_variance(size // shape[outputs], size // shape[inputs])
    generator = np.random.default_rng(rng)
    weights: Array
    if distribution == "normal":
        weights = generator.standard_normal(shape, dtype)
        weights *= math.sqrt(variance)
    elif distribution == "uniform":
        weights = generator.random(shape, dtype)
        weights -= 0.5
        weights *= 2 * math.sqrt(3 * variance)
    else:
        raise ValueError(f'distribution must be "normal" or "uniform", not {distribution!r}')
    return weights
