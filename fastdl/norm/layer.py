"""Batch normalization as a layer, with its parameters and running statistics."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from fastdl._core.scalars import check_below_one, check_flag, check_integer, check_non_negative
from fastdl._core.settings import optional
from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.norm.base import Affine, Linked, axis_number, feature_zeros
from fastdl.norm.standardizer import Standardizer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastdl._core.types import Array


class BatchNorm(Affine):
    """Normalizes with each batch's statistics in training, and with running ones in inference.

        running ← decay·running + (1 - decay)·batch, from mean 0 and variance 1

    The arrays `gamma`, `beta`, `dgamma`, `dbeta`, `running_mean` and `running_var` are only ever
    filled in place, even by assignment, so an optimizer can hold them, or the dicts `params` and
    `grads` that they are in.

    Args:
        axis: The axis of the features. With one example per column it is 0 here, and 1 in
            `Batches`.
        decay: The weight of the old running value: 1 - momentum in PyTorch, and momentum in
            Keras. 0 keeps the last batch, and None takes the plain mean of all batches.
        unbiased: Whether the running variance takes var·n/(n - 1), as in PyTorch but not Keras.
        relu: Whether to apply a ReLU in the same pass.
        dtype: Of the layer's own arrays. Outputs follow their inputs.

    >>> bn = fastdl.BatchNorm(1, decay=0.5)
    >>> y = bn.forward(np.float32([[0], [2]]), training=True)
    >>> bn.running_mean, bn.running_var
    (array([0.5], dtype=float32), array([1.5], dtype=float32))
    """

    _checks = {  # noqa: RUF012
        "axis": axis_number,
        "eps": check_non_negative,
        "decay": optional(check_below_one),
        "unbiased": check_flag,
        "relu": check_flag,
        "num_batches": lambda value, name: check_integer(value, name, 0),
    }
    _stored = ("gamma", "beta", "running_mean", "running_var")
    running_mean, running_var = (
        Linked("_running", "running_mean"),
        Linked("_running", "running_var"),
    )

    axis: int
    eps: float
    decay: float | None
    unbiased: bool
    relu: bool
    num_batches: int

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
        """Normalizes x. In training, x must stay unchanged until `backward`.

        Raises:
            FloatingPointError: The batch's statistics are not finite. The running ones are
                unchanged, but `out` has been written.
        """
        self._saved.clear()
        gamma, beta, mean, var = self._affine_map()
        if not check_flag(training, "training"):
            return kernels.inference(x, gamma, beta, mean, var, self.axis, self.eps, self.relu, out)
        y, saved = kernels.forward(x, gamma, beta, self.axis, self.eps, self.relu, None, None, out)
        if saved.count:
            take = 1 / (self.num_batches + 1) if self.decay is None else 1 - self.decay
            accumulate(saved, mean, var, 1 - take, take, self.unbiased)
            self.__dict__["num_batches"] += 1
        self._saved.append(saved)
        return y

    def _affine_map(self) -> tuple[Array, Array, Array, Array]:
        """Straight from the dicts: the four descriptors would cost as much as a small call."""
        mean, var = self._running.values()
        return self.params["gamma"], self.params["beta"], mean, var

    def reset_statistics(self) -> None:
        """Starts the running statistics afresh, at mean 0 and variance 1."""
        self.running_mean[...], self.running_var[...], self.num_batches = 0, 1, 0

    def recompute_statistics(self, batches: Iterable[ArrayLike]) -> None:
        """Sets the running statistics to those of a whole data set, given as this layer's inputs.

        They are pooled exactly: the sizes and the order of the batches do not matter.
        """
        if hasattr(batches, "__array__"):
            raise TypeError("batches must be an iterable of arrays; pass [x] for a single one")
        pooled, seen = Standardizer(axis=self.axis), 0
        for batch in batches:
            if isinstance(batch, tuple):
                raise TypeError("a batch is a tuple; pass (x for x, y in batches)")
            pooled.partial_fit(batch)
            seen += 1
        if pooled.count < 2:
            raise ValueError(f"a variance needs 2 or more values per feature, not {pooled.count}")
        var = pooled.var * (pooled.count / (pooled.count - 1) if self.unbiased else 1)
        fresh = {"running_mean": pooled.mean, "running_var": var, "num_batches": seen}
        self.load_state_dict(self.state_dict() | fresh)
