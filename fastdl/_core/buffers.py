"""Allocates the arrays that shadow a model's parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdl._core import outputs
from fastdl._core.arrays import axes_in_memory
from fastdl._core.types import Array


def zeros_beside(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Zeros shaped, typed and ordered like each array, and placed alike within a cache line.

    A loop that aligns itself to a parameter is then aligned to its state too. All lie in one
    buffer, which can use huge pages where each alone would be too small.
    """
    buffer = np.zeros(sum(array.nbytes + outputs.ALIGNMENT for array in arrays), np.uint8)
    base, offset = buffer.ctypes.data, 0
    shadows = []
    for array in arrays:
        address = array.ctypes.data if array.flags.aligned else 0  # State is never unaligned.
        offset += (address - base - offset) % outputs.ALIGNMENT
        order = axes_in_memory(array)
        packed: Array = np.ndarray([array.shape[k] for k in order], array.dtype, buffer, offset)
        shadows.append(packed.transpose([order.index(axis) for axis in range(array.ndim)]))
        offset += array.nbytes
    return tuple(shadows)


def new_weights(shape: tuple[int, int], dtype: np.dtype[Any], fortran: bool = True) -> Array:
    """An (in, out) matrix of zeros that, unless it is small, starts on a cache line.

    In Fortran order each unit's weights are one stretch, so the thread that computes some units
    can keep their weights, gradients and state in its own cache.
    """
    matrix = outputs.empty(*shape, dtype, fortran)
    matrix[...] = 0
    return matrix


def is_partial_view(array: Array) -> bool:
    """Whether the array shows only some of its owner's memory, or the owner is a tensor."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    try:
        return array.nbytes < memoryview(owner).nbytes
    except (TypeError, ValueError):
        return not isinstance(owner, np.ndarray) or array.nbytes < owner.nbytes
