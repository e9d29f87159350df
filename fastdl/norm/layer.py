"""Batch normalization as a layer, with its parameters and running statistics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from fastdl._core.scalars import check_below_one, check_flag, check_non_negative
from fastdl._core.settings import Setting, optional
from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.norm.base import (
    AffineMap,
    InPlaceArray,
    TrainableLayer,
    check_axis,
    check_count,
    feature_zeros,
)
from fastdl.norm.labels import labels_to_state
from fastdl.norm.standardizer import Standardizer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastdl._core.types import Array


class BatchNorm(TrainableLayer):
    """Normalizes with each batch's statistics in training, and with running ones in inference.

    The running statistics start at mean 0 and variance 1, and each training batch updates them::

        running ← decay·running + (1 - decay)·batch

    The layer fills its arrays in place, also when you assign to them, so an optimizer can hold
    them. Each setting is an attribute that you can assign. A layer that is trained on a table
    remembers the labels of its features, and refuses a table with other labels.

    Args:
        num_features: The length of the input along `axis`.
        axis: The axis of the features: 1 for (N, C) and NCHW, -1 for NHWC, and 0 if each example
            is a column.
        eps: Added to the variance before its square root is taken.
        decay: The weight of the old running value. It is 1 - momentum in PyTorch, and momentum in
            Keras. 0 keeps the last batch, and None takes the plain mean of all batches.
        unbiased: Whether the running variance takes var·n/(n - 1), as in PyTorch but not Keras.
        relu: Whether to apply a ReLU in the same pass.
        dtype: The dtype of the layer's own arrays. An output has the dtype of its input.

    Attributes:
        gamma: The scale of each feature, 1 at first.
        beta: The shift of each feature, 0 at first.
        dgamma: The gradient of gamma, from the last `backward`.
        dbeta: The gradient of beta, from the last `backward`.
        params: The dict of gamma and beta, to give to an optimizer.
        grads: The dict of their gradients, to give to its `step`.
        running_mean: The mean that inference uses.
        running_var: The variance that inference uses.
        num_batches: How many batches the running statistics have seen.

    Examples:
        >>> bn = fastdl.BatchNorm(1, decay=0.5)
        >>> y = bn.forward(np.float32([[0], [2]]), training=True)
        >>> bn.running_mean, bn.running_var
        (array([0.5], dtype=float32), array([1.5], dtype=float32))
    """

    axis = Setting(check_axis)
    eps = Setting(check_non_negative)
    decay = Setting(optional(check_below_one))
    unbiased = Setting(check_flag)
    relu = Setting(check_flag)
    num_batches = Setting(check_count)

    running_mean = InPlaceArray("_running", "running_mean")
    running_var = InPlaceArray("_running", "running_var")

    _array_dicts = ("params", "grads", "_running")
    _state_arrays = ("gamma", "beta", "running_mean", "running_var")

    def __init__(
        self,
        num_features: int,
        *,
        axis: int = 1,
        eps: float = 1e-5,
        decay: float | None = 0.9,
        unbiased: bool = True,
        relu: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        zeros = feature_zeros(num_features, dtype)
        super().__init__(
            zeros, axis=axis, eps=eps, decay=decay, unbiased=unbiased, relu=relu, num_batches=0
        )
        self._running = {"running_mean": zeros, "running_var": zeros + 1}

    def forward(self, x: ArrayLike, *, training: bool, out: Array | None = None) -> Array:
        """Returns the normalized x.

        Args:
            x: The batch. In training, the layer refers to it until the next `forward`.
            training: Whether to use the batch's statistics, update the running ones, and prepare
                for `backward`.
            out: Where to write the result. In inference it may be x itself.

        Raises:
            FloatingPointError: The batch's statistics are not finite. The running ones are
                unchanged, but `out` has been written.
        """
        self._saved = None
        labels = None if type(x) is np.ndarray else self._checked_labels(x, self.axis)
        # Reading these four as attributes would take as long as a small pass.
        gamma, beta = self.params["gamma"], self.params["beta"]
        mean, var = self._running["running_mean"], self._running["running_var"]
        if not check_flag(training, "training"):
            return kernels.inference(x, gamma, beta, mean, var, self.axis, self.eps, self.relu, out)

        y, saved = kernels.forward(x, gamma, beta, self.axis, self.eps, self.relu, out=out)
        if saved.count:
            batch_weight = 1 / (self.num_batches + 1) if self.decay is None else 1 - self.decay
            accumulate(saved, mean, var, 1 - batch_weight, batch_weight, self.unbiased)
            self.__dict__["num_batches"] += 1  # Skips the setting's check.
            if labels is not None:
                self._labels = labels
        self._save_for_backward(saved)
        return y

    def reset_statistics(self) -> None:
        """Starts the running statistics again, at mean 0 and variance 1."""
        self.running_mean[...] = 0
        self.running_var[...] = 1
        self.num_batches = 0

    def recompute_statistics(self, batches: Iterable[ArrayLike]) -> None:
        """Sets the running statistics to those of a whole data set.

        The result does not depend on the sizes or the order of the batches.

        Args:
            batches: This layer's inputs for the data set, one batch at a time.
        """
        if hasattr(batches, "__array__"):
            raise TypeError("batches must be an iterable of arrays; pass [x] for a single one")
        pooled = Standardizer(axis=self.axis)
        pooled._labels = self._labels  # gamma and beta were learned for these features.
        num_batches = 0
        for batch in batches:
            if isinstance(batch, tuple):
                raise TypeError("a batch is a tuple; pass (x for x, y in batches)")
            pooled.partial_fit(batch)
            num_batches += 1
        if pooled.count < 2:
            raise ValueError(f"a variance needs 2 or more values per feature, not {pooled.count}")
        if len(pooled.mean) != self._num_features():
            raise ValueError(
                f"the batches have {len(pooled.mean)} features, not {self._num_features()}"
            )
        var = pooled.var * (pooled.count / (pooled.count - 1) if self.unbiased else 1)
        fresh = {"running_mean": pooled.mean, "running_var": var, "num_batches": num_batches}
        self.load_state_dict(self.state_dict() | fresh | labels_to_state(pooled._labels))

    def _affine_map(self) -> AffineMap:
        return AffineMap(self.gamma, self.beta, self.running_mean, self.running_var, self.eps)
