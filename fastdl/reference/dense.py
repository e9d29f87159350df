"""What lies between a dense network's matrix products. Each function works in place."""

import numpy as np

from fastdl._core.types import Array


def dropout_factors(shape: tuple[int, ...], dropout: float, key: int) -> Array:
    """0 for a dropped value and 1/(1 - dropout) for a kept one, from a hash of its position."""
    word = np.uint32
    hashed = np.arange(np.prod(shape), dtype=word).reshape(shape) + word(key % 2**32)
    hashed = (hashed ^ hashed >> word(16)) * word(0x85EBCA6B)
    hashed = (hashed ^ hashed >> word(13) ^ word(key >> 32)) * word(0xC2B2AE35)
    hashed ^= hashed >> word(16)
    return np.where(hashed < int(dropout * 2**32), 0, 1 / (1 - dropout))


def _sigmoid(z: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-z)))


def activate(z: Array, bias: Array | None, kind: str, dropout: float = 0.0, key: int = 0) -> None:
    x = (z if bias is None else z + bias).astype(np.float64)
    h = {"identity": x, "relu": np.maximum(x, 0), "tanh": np.tanh(x), "sigmoid": _sigmoid(x)}[kind]
    z[...] = h * dropout_factors(z.shape, dropout, key)


def activate_backward(
    dh: Array, h: Array, dbias: Array | None, kind: str, dropout: float = 0.0, key: int = 0
) -> None:
    a = h.astype(np.float64) * (1 - dropout)
    slope = {"identity": a**0, "relu": a > 0, "tanh": 1 - a**2, "sigmoid": a * (1 - a)}[kind]
    dz = dh * dropout_factors(h.shape, dropout, key) * slope
    dh[...] = dz
    if dbias is not None:
        dbias[...] = dz.sum(axis=0)


def _log_softmax(z: Array) -> Array:
    shifted = z.astype(np.float64) - z.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def softmax(z: Array) -> None:
    z[...] = np.exp(_log_softmax(z))


def loss_and_gradient(
    z: Array,
    targets: Array,
    weights: Array | None,
    kind: str,
    scale: float,
    gains: Array | None = None,
    units: Array | None = None,
) -> float:
    gain = 1.0 if gains is None else gains.astype(np.float64)
    x, y = gain * z.astype(np.float64), targets.astype(np.float64)
    if kind == "cross_entropy":
        y = np.eye(z.shape[1])[targets]
        mean, losses = np.exp(_log_softmax(x)), -y * _log_softmax(x)
    elif kind == "binary_cross_entropy":
        mean, losses = _sigmoid(x), np.logaddexp(0, x) - y * x
    elif kind == "poisson":
        mean = np.exp(x)
        losses = y * (np.log(np.where(y > 0, y, 1)) - x) - y + mean
    else:
        mean, losses = x, (x - y) ** 2 / 2
    factors = scale * (np.ones(len(z)) if weights is None else weights.astype(np.float64))[:, None]
    z[...] = factors * (mean - y) / gain
    return float((factors * losses * (1 if units is None else units)).sum())
