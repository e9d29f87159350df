"""Allocates weights and arrays laid out like them, and finds who owns an array's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastdl._core import outputs
from fastdl._core.arrays import axes_in_memory
from fastdl._core.types import Array


def zeros_beside(arrays: Sequence[Array]) -> tuple[Array, ...]:
    """For each array, zeros with its shape, dtype, memory order and offset within a cache line.

    A loop that aligns itself to a parameter is then aligned to its state too. The zeros share one
    buffer, which can use huge pages even if each array alone would be too small for them.
    """
    buffer = np.zeros(sum(array.nbytes + outputs.ALIGNMENT for array in arrays), np.uint8)
    base, offset = buffer.ctypes.data, 0
    zeros = []
    for array in arrays:
        address = array.ctypes.data if array.flags.aligned else 0  # State is never unaligned.
        offset += (address - base - offset) % outputs.ALIGNMENT
        order = axes_in_memory(array)
        packed: Array = np.ndarray([array.shape[k] for k in order], array.dtype, buffer, offset)
        zeros.append(packed.transpose([order.index(axis) for axis in range(array.ndim)]))
        offset += array.nbytes
    return tuple(zeros)


def new_weights(shape: tuple[int, int], dtype: np.dtype[Any], fortran: bool = True) -> Array:
    """An (in, out) matrix of zeros that, unless it is small, starts on a cache line.

    In Fortran order each unit's weights are contiguous, so the thread that computes some units
    can keep their weights, gradients and state in its own cache.
    """
    matrix = outputs.empty(*shape, dtype, fortran)
    matrix[...] = 0
    return matrix


def memory_owner(array: Array) -> Any:
    """The array, buffer or tensor at the end of the array's chain of bases."""
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return owner


def is_partial_view(array: Array) -> bool:
    """Whether the array covers only part of its owner's memory, or the owner is a tensor."""
    owner = memory_owner(array)
    if isinstance(owner, np.ndarray):
        return array.nbytes < owner.nbytes
    try:
        return array.nbytes < memoryview(owner).nbytes
    except TypeError:  # Tensors do not offer the buffer protocol.
        return True
