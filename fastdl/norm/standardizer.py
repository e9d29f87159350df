"""Normalizes inputs with the statistics of the training set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdl._core.arrays import real_array
from fastdl._core.settings import Configurable, Setting
from fastdl._core.state import Change, apply_changes, check_keys, copy_for, plan_copies
from fastdl._core.tables import Labels, check_same_labels, describe_column
from fastdl.norm import _batchnorm as kernels
from fastdl.norm.base import check_axis, check_count
from fastdl.norm.labels import feature_labels, label_keys_in, labels_from_state, labels_to_state

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array, State

# The rows of an array of moments. The residual is what rounding left out of the mean; with it,
# merging many chunks does not pile up rounding errors.
_MOMENTS = ("mean", "var", "residual")
_NO_MOMENTS: Array = np.empty((len(_MOMENTS), 0))
_VALUES_PER_PIECE = 1 << 20
# A deviation of at most this times the mean is only rounding, as between 0.1 and 0.3 - 0.2.
_ROUNDING = 2 * np.finfo(np.float64).eps


class Standardizer(Configurable):
    """Maps each feature to (x - mean)/deviation, with the statistics of the training set.

    The deviation of a constant feature is taken as 1. If the training set is a table, such as a
    DataFrame, its labels are remembered, and a table with other labels or in another order is
    refused.

    Args:
        axis: The axis of the features. It is 0 if each example is a column.

    Attributes:
        count: How many values of each feature it has seen.

    Examples:
        >>> scaler = fastdl.Standardizer().partial_fit([[0.0, 7.0]]).partial_fit([[4.0, 7.0]])
        >>> scaler.transform([[6.0, 8.0]])
        array([[2., 1.]])
    """

    axis = Setting(check_axis)
    _labels: Labels = None

    def __init__(self, *, axis: int = 1) -> None:
        self.axis = axis
        self.count = 0
        self._moments = _NO_MOMENTS

    @property
    def mean(self) -> Array:
        """The mean of each feature, in float64."""
        return self._moment("mean")

    @property
    def var(self) -> Array:
        """The biased variance of each feature, in float64."""
        return self._moment("var")

    @property
    def effective_var(self) -> Array:
        """The variance that `transform` uses: `var`, but 1 for a constant feature."""
        is_constant = np.sqrt(self.var) <= _ROUNDING * abs(self.mean)
        return np.where(is_constant, 1.0, self.var)

    def fit(self, X: ArrayLike) -> Standardizer:
        """Takes the statistics of X, forgets any earlier ones, and returns this object.

        Args:
            X: The training set.

        Raises:
            FloatingPointError: X holds NaN or infinity. Nothing has changed.
        """
        array, labels = self._read(X)
        moments, count = self._with_chunk(_NO_MOMENTS, 0, array, labels)
        if not count:
            raise ValueError("X is empty")
        vars(self).update(_moments=moments, _labels=labels, count=count)
        return self

    def partial_fit(self, X: ArrayLike) -> Standardizer:
        """Adds X to the statistics, and returns this object.

        Args:
            X: A chunk of the training set.

        Raises:
            FloatingPointError: X holds NaN or infinity. Nothing has changed.
        """
        array, labels = self._read(X)
        self._check_features(array, labels)
        moments, count = self._with_chunk(self._moments, self.count, array, labels)
        if self._labels is not None or count == self.count:
            labels = self._labels
        # In one call, so that an interruption cannot separate the moments from their count.
        vars(self).update(_moments=moments, _labels=labels, count=count)
        return self

    def transform(self, X: ArrayLike, *, out: Array | None = None) -> Array:
        """Returns (X - mean)/deviation.

        Args:
            X: Data with the features of the training set.
            out: Where to write the result. It may be X itself.
        """
        array, labels = self._read(X)
        self._check_features(array, labels)
        mean, var = self.mean, self.effective_var
        return kernels.inference(
            array, gamma=None, beta=None, mean=mean, var=var, axis=self.axis, eps=0, out=out
        )

    def fit_transform(self, X: ArrayLike) -> Array:
        """Fits to X, and returns X transformed.

        Args:
            X: The training set.
        """
        return self.fit(X).transform(X)

    def inverse_transform(self, X: ArrayLike, *, out: Array | None = None) -> Array:
        """Returns X·deviation + mean, which undoes `transform`.

        Args:
            X: Standardized data.
            out: Where to write the result. It may be X itself.
        """
        array, labels = self._read(X)
        self._check_features(array, labels)
        deviation = np.sqrt(self.effective_var)
        zeros = np.zeros_like(deviation)
        return kernels.inference(
            array, deviation, self.mean, mean=zeros, var=zeros, axis=self.axis, eps=1, out=out
        )

    def state_dict(self) -> State:
        """Returns a copy of the axis, the statistics, and the features' labels if there are any."""
        moments = dict(zip(_MOMENTS, self._moments.copy(), strict=True))
        return {"axis": self.axis, "count": self.count, **moments, **labels_to_state(self._labels)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave. If it raises, nothing has changed.

        Args:
            state: If this object has been fitted, the state must have as many features.
        """
        check_keys(state, ["axis", "count", *_MOMENTS, *label_keys_in(state)])
        axis = check_axis(state["axis"], "axis")
        count = check_count(state["count"], "count")
        template = self.mean if self.count and count else np.empty(np.size(state["mean"]))
        moments = np.stack([copy_for(template, state[key], f"state[{key!r}]") for key in _MOMENTS])
        labels = labels_from_state(state, len(template))
        changes: list[Change] = []
        if self._moments.shape == moments.shape and self._moments.flags.writeable:
            # Arrays that were read from `mean` and `var` show the loaded values too.
            changes = plan_copies([self._moments], [moments], ["state"])
            moments = self._moments
        loaded = {"axis": axis, "count": count, "_moments": moments, "_labels": labels}
        apply_changes([*changes, partial(vars(self).update, loaded)])

    def __repr__(self) -> str:
        return f"Standardizer({self._describe_settings()})"

    def _moment(self, name: str) -> Array:
        if not self.count:
            raise RuntimeError("this Standardizer has seen no data; call fit first")
        row: Array = self._moments[_MOMENTS.index(name)]
        return row

    def _read(self, X: ArrayLike) -> tuple[Array, Labels]:
        array = real_array(X, "X")
        return array, None if array is X else feature_labels(X, self.axis)

    def _check_features(self, array: Array, labels: Labels) -> None:
        if labels is not None:
            check_same_labels(labels, self._labels, "X")
        if self.count and array.ndim > 1 and -array.ndim <= self.axis < array.ndim:
            given, fitted = array.shape[self.axis], self._moments.shape[1]
            if given != fitted:
                raise ValueError(f"X has {given} features, not {fitted}")

    def _with_chunk(
        self, moments: Array, count: int, chunk: Array, labels: Labels
    ) -> tuple[Array, int]:
        """The moments and the count after adding a chunk. It changes nothing."""
        for piece in _pieces(chunk, self.axis):
            piece_moments, piece_count = kernels.moments(piece, self.axis)
            if piece_count:
                count += piece_count
                moments = _merge(moments, piece_moments, new_share=piece_count / count)
        (not_finite,) = (~np.isfinite(moments[_MOMENTS.index("var")])).nonzero()
        if len(not_finite):
            raise FloatingPointError(
                f"{self._describe_feature(labels, not_finite[0])} of X holds NaN or infinity, or "
                "its variance overflows; the statistics are unchanged"
            )
        return moments, count

    def _describe_feature(self, labels: Labels, index: int) -> str:
        if labels is None:
            return f"feature {index}"
        return describe_column(labels, index) if self.axis in (1, -1) else f"row {labels[index]!r}"


def _pieces(X: Array, axis: int) -> list[Array]:
    """Cuts an array that the loops must first copy, so that the copies stay small."""
    needs_no_copy = X.dtype in (np.float32, np.float64) and X.flags.forc
    if needs_no_copy or X.size <= _VALUES_PER_PIECE or X.ndim < 2:
        return [X]
    other_axes = [k for k in range(X.ndim) if k != axis % X.ndim]
    longest = max(other_axes, key=lambda k: X.shape[k])
    return np.array_split(X, min(X.shape[longest], X.size // _VALUES_PER_PIECE), longest)


def _merge(old: Array, new: Array, new_share: float) -> Array:
    """The moments of two sets together, where the new set has that share of the values."""
    if new_share == 1:
        return new
    old_mean, old_var, old_residual = old
    new_mean, new_var, new_residual = new
    with np.errstate(all="ignore"):
        gap = (new_mean - old_mean) + (new_residual - old_residual)
        move = old_residual + new_share * gap
        mean = old_mean + move
        var = old_var + new_share * (new_var - old_var + (1 - new_share) * gap * gap)
        residual = (old_mean - mean) + move
        return np.stack([mean, var, residual])
