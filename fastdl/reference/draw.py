"""Random weights, from the words of a SplitMix64 stream."""

import math

import numpy as np

from fastdl._core.types import Array
from fastdl.reference.shuffle import GOLDEN, WORD, mix


def draw(size: int, state: int, deviation: float, normal: bool) -> Array:
    """Float64 values of mean 0. Normal ones come in pairs, by Box and Muller's transform."""
    words = [mix((state + k * GOLDEN) % WORD) for k in range(1, size + size % 2 + 1)]
    uniform: Array = np.array([((word >> 12) + 0.5) / 2**52 for word in words])
    if not normal:
        return (uniform[:size] - 0.5) * (deviation * math.sqrt(12))
    radius, angle = np.sqrt(-2 * np.log(uniform[::2])), 2 * np.pi * (uniform[1::2] - 0.5)
    pairs: Array = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return pairs.ravel()[:size] * deviation
