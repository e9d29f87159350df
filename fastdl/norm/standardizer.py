"""Normalizes inputs with the statistics of the training set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.scalars import check_integer
from fastdl._core.state import check_keys, copy_for
from fastdl.norm import _batchnorm as kernels
from fastdl.norm.base import axis_number

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array, State

_ROWS = ("mean", "var", "residual")
_PIECE_SIZE = 1 << 20


class Standardizer:
    """Maps each feature to (x - mean)/deviation. A constant feature has its deviation taken as 1.

    `count` is how many values per feature it has seen. `mean` and `var` (biased) are float64.

    Args:
        axis: The axis of the features: 0 with one example per column.

    >>> scaler = fastdl.Standardizer().partial_fit([[0.0, 7.0]]).partial_fit([[4.0, 7.0]])
    >>> scaler.transform([[6.0, 8.0]])
    array([[2., 1.]])
    """

    def __init__(self, *, axis: int = 1) -> None:
        self.axis = axis_number(axis, "axis")
        self.count = 0
        # The mean is mean + residual, so that merging chunks does not round it again and again.
        self._moments: Array = np.empty((3, 0))

    @property
    def mean(self) -> Array:
        return self._fitted()[0]

    @property
    def var(self) -> Array:
        return self._fitted()[1]

    @property
    def effective_var(self) -> Array:
        """The variance that `transform` uses: `var`, but 1 for a constant feature."""
        # 0.1 beside 0.3 - 0.2 is a constant too, and dividing by its deviation would wreck it.
        constant = np.sqrt(self.var) <= 2 * np.finfo(float).eps * abs(self.mean)
        return np.where(constant, 1.0, self.var)

    def fit(self, X: ArrayLike) -> Standardizer:
        """Takes the statistics of X, and forgets any earlier ones."""
        fresh = Standardizer(axis=self.axis).partial_fit(X)
        if not fresh.count:
            raise ValueError("X is empty")
        self._moments, self.count = fresh._moments, fresh.count
        return self

    def partial_fit(self, X: ArrayLike) -> Standardizer:
        """Adds a chunk of the training set to the statistics."""
        moments, count = self._moments, self.count
        for piece in _pieces(real_array(X, "X"), self.axis):
            added, added_count = kernels.moments(piece, self.axis)
            if count and added.shape != moments.shape:
                raise ValueError(f"X has {added.shape[1]} features, not {moments.shape[1]}")
            if added_count:
                count += added_count
                moments = _merge(moments, added, added_count / count)
        if len(bad := np.flatnonzero(~np.isfinite(moments[1]))):
            raise FloatingPointError(
                f"feature {bad[0]} of X holds NaN or infinity, or its variance overflows; "
                "the statistics are unchanged"
            )
        self._moments, self.count = moments, count
        return self

    def transform(self, X: ArrayLike, *, out: Array | None = None) -> Array:
        """Standardizes X. `out` may be X itself."""
        X = self._checked(X)
        return kernels.inference(
            X, None, None, self.mean, self.effective_var, self.axis, 0, False, out
        )

    def fit_transform(self, X: ArrayLike) -> Array:
        return self.fit(X).transform(X)

    def inverse_transform(self, X: ArrayLike, *, out: Array | None = None) -> Array:
        """Undoes `transform`. `out` may be X itself."""
        X = self._checked(X)
        zeros, scale = np.zeros_like(self.mean), np.sqrt(self.effective_var)
        return kernels.inference(X, scale, self.mean, zeros, zeros, self.axis, 1, False, out)

    def state_dict(self) -> State:
        """A copy of the axis and the statistics."""
        rows = dict(zip(_ROWS, self._moments.copy(), strict=True))
        return {"axis": self.axis, "count": self.count, **rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave. If it raises, nothing changed."""
        check_keys(state, ["axis", "count", *_ROWS])
        axis, count = axis_number(state["axis"], "axis"), check_integer(state["count"], "count", 0)
        model = self.mean if self.count and count else np.empty(np.size(state["mean"]))
        moments = np.stack([copy_for(model, state[row], f"state[{row!r}]") for row in _ROWS])
        if self._moments.shape == moments.shape:
            self._moments[...] = moments
        else:
            self._moments = moments
        self.axis, self.count = axis, count

    def __repr__(self) -> str:
        return f"Standardizer(axis={self.axis})"

    def _checked(self, X: ArrayLike) -> Array:
        array, features = real_array(X, "X"), len(self.mean)
        if (
            array.ndim > 1
            and -array.ndim <= self.axis < array.ndim
            and array.shape[self.axis] != features
        ):
            raise ValueError(f"X has {array.shape[self.axis]} features, not {features}")
        return array

    def _fitted(self) -> list[Array]:
        if not self.count:
            raise RuntimeError("this Standardizer has seen no data; call fit first")
        return list(self._moments)


def _pieces(X: Array, axis: int) -> list[Array]:
    """Cuts an array that the loops must first copy, so that the copies stay small."""
    in_place = X.dtype in (np.float32, np.float64) and X.flags.forc
    if in_place or X.size <= _PIECE_SIZE or X.ndim < 2:
        return [X]
    others = [k for k in range(X.ndim) if k != axis % X.ndim]
    along = max(others, key=lambda k: X.shape[k])
    return np.array_split(X, min(X.shape[along], X.size // _PIECE_SIZE), along)


def _merge(old: Array, new: Array, share: float) -> Array:
    """The moments of two sets together, where `new` has that share of the values."""
    if share == 1:
        return new
    with np.errstate(all="ignore"):
        gap = (new[0] - old[0]) + (new[2] - old[2])
        move = old[2] + share * gap
        mean = old[0] + move
        var = old[1] + share * (new[1] - old[1] + (1 - share) * gap * gap)
        return np.stack([mean, var, (old[0] - mean) + move])
