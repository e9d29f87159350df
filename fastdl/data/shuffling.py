"""Random orders, and the rows that they pick."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastdl.data import _permute as permute
from fastdl.data._epoch import Dataset
from fastdl.data._gather import take  # A Python wrapper would slow a small call by a quarter.

if TYPE_CHECKING:
    from fastdl._core.types import Array, Seed

__all__ = ["permutation", "shuffle", "take"]


def permutation(n: int, seed: Seed = None) -> Array:
    """The integers from 0 to n - 1 in random order, as int64.

    This is the order of epoch 0 in `Batches` with the same seed. A seed gives the same order on
    every CPU and with every version of NumPy and fastdl.

    Args:
        n: How many integers.
        seed: A non-negative integer of any size, or a `Generator` or None to draw one.

    Examples:
        >>> fastdl.permutation(5, seed=0)
        array([1, 4, 2, 3, 0])
    """
    return permute.permutation(n, seed, 0)


def shuffle(*arrays: Any, seed: Seed = None, axis: int | tuple[int, ...] = 0) -> Any:
    """Copies of the arrays, with the rows of all of them in the same random order.

    Args:
        *arrays: Arrays, SciPy sparse matrices, tables or lists with equally many rows. A table or
            list gives an array of objects if no other dtype holds all of its values exactly.
        seed: A non-negative integer of any size, or a `Generator` or None to draw one.
        axis: The axis of the rows, or a tuple with one axis for each array.

    Returns:
        A tuple of arrays, or the array itself if there is only one.

    Examples:
        >>> letters, numbers = fastdl.shuffle(list("abc"), [0, 1, 2], seed=1)
        >>> ["abc"[number] for number in numbers] == letters.tolist()
        True
    """
    data = Dataset(arrays, axis)
    return data.take(permute.permutation(data.rows, seed, 0))
