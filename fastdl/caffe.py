"""Caffe's BatchNorm and Scale layers, with blobs as Caffe stores them.

Caffe's BatchNorm only normalizes, and the Scale layer after it has gamma and beta. Features lie
along axis 1. To copy in a trained model's arrays, assign them to `blobs` or to one of its items.

Examples:
    >>> norm = fastdl.caffe.BatchNorm(1, eps=0)
    >>> norm.blobs = [[20.0], [40.0], [10.0]]
    >>> norm.forward(np.float32([[6]]), training=False)
    array([[2.]], dtype=float32)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.scalars import check_flag, check_non_negative, check_unit_interval
from fastdl._core.settings import Setting, optional
from fastdl._core.state import copy_into
from fastdl._core.types import Array
from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.norm.base import (
    AffineMap,
    InPlaceArray,
    Layer,
    TrainableLayer,
    feature_zeros,
    make_writable,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

__all__ = ["BatchNorm", "Scale"]


class Blobs(list[Array]):
    """A list of a layer's own arrays. Assigning to an item copies into that array."""

    # The layer's dict that the arrays come from, and their keys in it.
    _source: tuple[dict[str, Array], Sequence[str]] = ({}, ())

    def __setitem__(self, index: SupportsIndex | slice, value: Any) -> None:
        if isinstance(index, slice):
            targets, values = self[index], list(value)
        else:
            targets, values = [self[index]], [value]
        if len(values) != len(targets):
            raise ValueError(f"{len(targets)} blobs are needed, not {len(values)}")
        # Old models store every blob with 4 dimensions.
        blobs = [np.atleast_1d(real_array(each, "the blob").squeeze()) for each in values]
        copy_into(targets, blobs, ["the blob"] * len(blobs))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the layer's dict in place of the arrays.

        joblib keeps the identity of a dict but not of an array, so this keeps an optimizer over
        the blobs linked to the layer.
        """
        arrays, keys = self._source
        if keys and list(map(id, self)) == [id(arrays[key]) for key in keys]:
            return Blobs, (), self._source
        return Blobs, (list(self),)

    def __setstate__(self, source: tuple[dict[str, Array], Sequence[str]]) -> None:
        make_writable(source[0])
        self._fill(*source)

    def _fill(self, arrays: dict[str, Array], keys: Sequence[str]) -> Blobs:
        self._source = arrays, keys
        self.extend(map(arrays.__getitem__, keys))
        return self


class BatchNorm(Layer):
    """Caffe's BatchNorm, which normalizes and has no parameters.

    Its blobs are M, V and c, which start at 0. The stored statistics are M/c and V/c. With f as
    the moving average fraction, each training batch of n values per feature updates them::

        c ← f·c + 1     M ← f·M + mean     V ← f·V + var·n/(n - 1)

    Args:
        num_features: The length of the input along axis 1.
        moving_average_fraction: The weight f of the old sums.
        eps: Added to the variance before its square root is taken.
        use_global_stats: Whether to use the stored statistics and leave them unchanged. None does
            so in testing, and not in training.
        dtype: The dtype of the blobs. An output has the dtype of its input.
    """

    moving_average_fraction = Setting(check_unit_interval)
    eps = Setting(check_non_negative)
    use_global_stats = Setting(optional(check_flag))

    mean_sum = InPlaceArray("_sums", "mean_sum")
    var_sum = InPlaceArray("_sums", "var_sum")
    weight_sum = InPlaceArray("_sums", "weight_sum")

    _array_dicts = ("_sums",)
    _state_arrays = ("mean_sum", "var_sum", "weight_sum")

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
    def blobs(self) -> Blobs:
        """M, V and c. Assigning to the list, or to an item, copies into them."""
        return Blobs()._fill(self._sums, self._state_arrays)

    @blobs.setter
    def blobs(self, values: Iterable[ArrayLike]) -> None:
        self.blobs[:] = values

    @property
    def mean(self) -> Array:
        """The stored mean, M/c, in float64."""
        return self._stored_statistic(self.mean_sum)

    @property
    def var(self) -> Array:
        """The stored variance, V/c, in float64."""
        return self._stored_statistic(self.var_sum)

    def forward(self, x: ArrayLike, *, training: bool) -> Array:
        """Returns the normalized x.

        Args:
            x: The batch. The layer refers to it until the next `forward`.
            training: Whether this is Caffe's TRAIN phase, and not TEST. `backward` works in both.
        """
        self._saved = None
        labels = None if type(x) is np.ndarray else self._checked_labels(x, axis=1)
        testing = not check_flag(training, "training")
        frozen = testing if self.use_global_stats is None else self.use_global_stats
        if frozen:
            y, saved = kernels.forward(x, eps=self.eps, mean=self.mean, var=self.var)
        else:
            y, saved = kernels.forward(x, eps=self.eps, allow_single_value=True)
        sums = self._sums  # Reading its arrays as attributes would take as long as a small pass.
        if y.shape[1] != len(sums["mean_sum"]):
            raise ValueError(f"x has {y.shape[1]} features, not {self._num_features()}")
        if saved.count and not frozen:
            fraction = self.moving_average_fraction
            accumulate(saved, sums["mean_sum"], sums["var_sum"], fraction, batch_weight=1)
            sums["weight_sum"][0] = fraction * float(sums["weight_sum"][0]) + 1
            if labels is not None:
                self._labels = labels
        self._save_for_backward(saved)
        return y

    def backward(self, dy: ArrayLike) -> Array:
        """Returns dx for the last forward pass.

        Args:
            dy: The gradient with respect to that pass's output.

        Raises:
            RuntimeError: x has changed since that pass. Or the pass has already had a backward,
                while an earlier pass has had none.
        """
        return self._backward(dy, out=None, dgamma=None, dbeta=None)

    def _stored_statistic(self, blob: Array) -> Array:
        if not self.weight_sum[0]:  # Caffe would go on with statistics of 0.
            raise ValueError("this layer has no stored statistics; train it, or set its blobs")
        statistic = blob.astype(np.float64) / float(self.weight_sum[0])
        statistic.flags.writeable = False  # It is a copy, so a write would be lost.
        return statistic

    def _affine_map(self) -> AffineMap:
        return AffineMap(mean=self.mean, var=self.var, eps=self.eps)


class Scale(TrainableLayer):
    """Caffe's Scale: y = gamma·x, or gamma·x + beta with `bias_term`.

    It has the attributes `gamma`, `beta`, `dgamma`, `dbeta`, `params` and `grads`, as
    `fastdl.BatchNorm` does.

    Args:
        num_features: The length of the input along axis 1.
        bias_term: Whether to add beta.
        dtype: The dtype of the blobs. An output has the dtype of its input.
    """

    bias_term = Setting(check_flag)

    _array_dicts = ("params", "grads")
    _state_arrays = ("gamma", "beta")

    def __init__(
        self, num_features: int, *, bias_term: bool = False, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(feature_zeros(num_features, dtype), bias_term=bias_term)

    @property
    def blobs(self) -> Blobs:
        """gamma, and beta with `bias_term`. Assigning to the list or an item copies into them."""
        return Blobs()._fill(self.params, ("gamma", "beta") if self.bias_term else ("gamma",))

    @blobs.setter
    def blobs(self, values: Iterable[ArrayLike]) -> None:
        self.blobs[:] = values

    @property
    def diffs(self) -> list[Array]:
        """The gradients of the blobs, from the last `backward`."""
        return [self.dgamma, self.dbeta] if self.bias_term else [self.dgamma]

    def forward(self, x: ArrayLike, *, training: bool = True) -> Array:
        """Returns the scaled x.

        Args:
            x: The batch. The layer refers to it until the next `forward`.
            training: Whether this is Caffe's TRAIN phase. The result is the same in both phases.
        """
        self._saved = None
        labels = None if type(x) is np.ndarray else self._checked_labels(x, axis=1)
        gamma = self.gamma
        beta = self.beta if self.bias_term else None
        # This is BatchNorm with frozen statistics, where mean = 0 and var + eps = 1.
        zeros = np.zeros(np.size(gamma), np.float64)
        y, saved = kernels.forward(x, gamma, beta, eps=1, mean=zeros, var=zeros)
        if labels is not None and training:
            self._labels = labels
        self._save_for_backward(saved)
        return y

    def _affine_map(self) -> AffineMap:
        return AffineMap(gamma=self.gamma, beta=self.beta if self.bias_term else None)
