"""Batch normalization, computed in float64 and rounded at the end."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array


class Saved(NamedTuple):
    x: Array
    gamma: Array
    beta: Array
    mean: Array
    var: Array
    axis: int
    eps: float
    relu: bool
    frozen: bool


def _floats(values: ArrayLike) -> Array:
    """The values in float32 if that can hold their dtype, and otherwise in float64."""
    array = np.asarray(values)
    narrow = np.can_cast(array.dtype, np.float32)
    return array.astype(np.float32 if narrow else np.float64, copy=False)


def _by_feature(x: Array, axis: int) -> Array:
    """x in float64 with one packed row per feature, along which NumPy sums pairwise."""
    rows = np.ascontiguousarray(np.moveaxis(x, axis, 0), np.float64)
    return rows.reshape(len(rows), -1)


def _like_x(rows: Array, saved: Saved, out: Array | None) -> Array:
    """Undoes `_by_feature`, into `out` or into a new array with x's dtype and memory order."""
    out = np.empty_like(saved.x) if out is None else out
    by_feature = np.moveaxis(out, saved.axis, 0)
    by_feature[...] = rows.reshape(by_feature.shape)
    return out


def _column(values: ArrayLike) -> Array:
    return np.array(values, np.float64).reshape(-1, 1)


def _normalize(x: Array, saved: Saved) -> tuple[Array, Array, Array]:
    """r, x̂, and y before any ReLU."""
    r = 1 / np.sqrt(_column(saved.var) + saved.eps)
    x_hat = (x - _column(saved.mean)) * r
    return r, x_hat, _column(saved.gamma) * x_hat + _column(saved.beta)


def batchnorm_forward(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    out: Array | None = None,
) -> tuple[Array, Saved]:
    x = _floats(x)
    rows = _by_feature(x, axis)
    gamma = np.ones(len(rows), x.dtype) if gamma is None else _floats(gamma).copy()
    beta = np.zeros_like(gamma) if beta is None else _floats(beta).copy()
    frozen = mean is not None
    if mean is None or var is None:
        mean, var = rows.mean(axis=1), rows.var(axis=1)
    mean, var = _column(mean).ravel(), _column(var).ravel()
    saved = Saved(x, gamma, beta, mean, var, axis, eps, relu, frozen)
    _, _, y = _normalize(rows, saved)
    return _like_x(np.maximum(y, 0) if relu else y, saved, out), saved


def batchnorm_backward(
    dy: ArrayLike, saved: Saved, *, out: Array | None = None
) -> tuple[Array, Array, Array]:
    r, x_hat, y = _normalize(_by_feature(saved.x, saved.axis), saved)
    delta = _by_feature(np.asarray(dy, saved.x.dtype), saved.axis)
    if saved.relu:
        delta = np.where(y <= 0, 0, delta)
    dbeta, dgamma = delta.sum(axis=1), (delta * x_hat).sum(axis=1)
    if not saved.frozen:
        n = delta.shape[1]
        delta = delta - _column(dbeta) / n - x_hat * _column(dgamma) / n
    return (
        _like_x(_column(saved.gamma) * r * delta, saved, out),
        dgamma.astype(saved.gamma.dtype).reshape(saved.gamma.shape),
        dbeta.astype(saved.beta.dtype).reshape(saved.beta.shape),
    )


def batchnorm_inference(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    out: Array | None = None,
) -> Array:
    return batchnorm_forward(
        x, gamma, beta, axis=axis, eps=eps, relu=relu, mean=mean, var=var, out=out
    )[0]
