"""Caffe's BatchNorm and Scale layers, with blobs as Caffe stores them.

Caffe's BatchNorm only normalizes; the Scale layer after it has gamma and beta. Features lie along
axis 1. Assign a trained model's arrays to `blobs`, or to one of its items, to copy them in.

>>> norm = fastdl.caffe.BatchNorm(1, eps=0)
>>> norm.blobs = [[20.0], [40.0], [10.0]]
>>> norm.forward(np.float32([[6]]), training=False)
array([[2.]], dtype=float32)
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.scalars import check_flag, check_non_negative, check_unit_interval
from fastdl._core.settings import optional
from fastdl._core.state import copy_into
from fastdl._core.types import Array
from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.norm.base import Affine, Layer, Linked, feature_zeros

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = ["BatchNorm", "Scale"]


class Blobs(list[Array]):
    """A layer's own arrays. Assigning to an item copies into it."""

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        targets, values = (
            (self[index], list(value)) if isinstance(index, slice) else ([self[index]], [value])
        )
        if len(values) != len(targets):
            raise ValueError(f"{len(targets)} blobs are needed, not {len(values)}")
        # Old models store every blob with 4 dimensions.
        blobs = [np.atleast_1d(real_array(each, "the blob").squeeze()) for each in values]
        copy_into(targets, blobs, ["the blob"] * len(blobs))


class _CaffeLayer(Layer):
    def _own_blobs(self) -> list[Array]:
        return [getattr(self, name) for name in self._stored]

    @property
    def blobs(self) -> Blobs:
        return Blobs(self._own_blobs())

    @blobs.setter
    def blobs(self, values: Iterable[ArrayLike]) -> None:
        self.blobs[:] = values


class BatchNorm(_CaffeLayer):
    """Caffe's BatchNorm. Its blobs are M, V and c, all from 0. With f the moving average fraction:

        c ← f·c + 1     M ← f·M + mean     V ← f·V + var·n/(n - 1)

    Args:
        use_global_stats: Whether to use the stored statistics M/c and V/c, and leave them alone.
            None does so in testing, and not in training.
    """

    _checks = {  # noqa: RUF012
        "moving_average_fraction": check_unit_interval,
        "eps": check_non_negative,
        "use_global_stats": optional(check_flag),
    }
    _stored = ("mean_sum", "var_sum", "weight_sum")
    mean_sum, var_sum, weight_sum = (Linked("_sums", name) for name in _stored)

    moving_average_fraction: float
    eps: float
    use_global_stats: bool | None

    def __init__(
        self,
        num_features: int,
        *,
        moving_average_fraction: float = 0.999,
        eps: float = 1e-5,
        use_global_stats: bool | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(
            moving_average_fraction=moving_average_fraction,
            eps=eps,
            use_global_stats=use_global_stats,
        )
        zeros = feature_zeros(num_features, dtype)
        self._sums = {"mean_sum": zeros, "var_sum": zeros.copy(), "weight_sum": zeros[:1].copy()}

    @property
    def mean(self) -> Array:
        """The stored mean, M/c, in float64."""
        return self._stored_statistic(self.mean_sum)

    @property
    def var(self) -> Array:
        """The stored variance, V/c, in float64."""
        return self._stored_statistic(self.var_sum)

    def _stored_statistic(self, blob: Array) -> Array:
        if not self.weight_sum[0]:  # Caffe goes on with zeros.
            raise ValueError("this layer has no stored statistics; train it, or set its blobs")
        statistic = blob.astype(np.float64) / float(self.weight_sum[0])
        statistic.flags.writeable = False  # It is a copy: a write would be lost.
        return statistic

    def forward(self, x: ArrayLike, *, training: bool) -> Array:
        """Normalizes x, which must stay unchanged until `backward`."""
        self._saved.clear()
        testing = not check_flag(training, "training")
        stored = testing if self.use_global_stats is None else self.use_global_stats
        mean, var = (self.mean, self.var) if stored else (None, None)
        y, saved = kernels.forward(x, None, None, 1, self.eps, False, mean, var, None, True)
        if len(saved.mean) != len(self.mean_sum):
            raise ValueError(f"x has {len(saved.mean)} features, not {len(self.mean_sum)}")
        if saved.count and not stored:
            fraction = self.moving_average_fraction
            accumulate(saved, self.mean_sum, self.var_sum, fraction, 1, True)
            self.weight_sum[0] = fraction * float(self.weight_sum[0]) + 1
        self._saved.append(saved)
        return y

    def backward(self, dy: ArrayLike) -> Array:
        """Returns dx."""
        return kernels.backward(dy, self._last_saved(), None)[0]


class Scale(Affine, _CaffeLayer):
    """Caffe's Scale: y = gamma·x, plus beta with `bias_term`. Those are its blobs.

    `backward` overwrites `dgamma` and `dbeta`; `diffs` lists them as `blobs` lists the parameters.
    """

    _checks = {"bias_term": check_flag}  # noqa: RUF012
    _stored = ("gamma", "beta")

    bias_term: bool

    def __init__(
        self, num_features: int, *, bias_term: bool = False, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(feature_zeros(num_features, dtype), bias_term=bias_term)

    def _own_blobs(self) -> list[Array]:
        return [self.gamma, self.beta][: 1 + self.bias_term]

    @property
    def diffs(self) -> list[Array]:
        return [self.dgamma, self.dbeta][: 1 + self.bias_term]

    def forward(self, x: ArrayLike, *, training: bool = True) -> Array:
        """Scales x, which must stay unchanged until `backward`. Both phases do the same."""
        self._saved.clear()
        # BatchNorm frozen at mean 0 and var + eps = 1 is just this.
        zeros, beta = np.zeros_like(self.gamma), self.beta if self.bias_term else None
        y, saved = kernels.forward(x, self.gamma, beta, 1, 1, False, zeros, zeros, None)
        self._saved.append(saved)
        return y
