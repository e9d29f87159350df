"""Random orders, and the rows that they pick."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastdl.data import _permute as permute
from fastdl.data._epoch import Dataset
from fastdl.data._gather import take  # A Python frame would cost a quarter of a small call.

if TYPE_CHECKING:
    from fastdl._core.types import Array, Seed

__all__ = ["permutation", "shuffle", "take"]
__test__ = {"take": take.__doc__}


def permutation(n: int, seed: Seed = None) -> Array:
    """0 to n - 1 in random order, as int64: the order of epoch 0 in `Batches` with that seed.

    The seed is an integer from 0, of any size, or a `Generator` or None to draw one. A seed gives
    the same order on every CPU and with every version of NumPy and fastdl.

    >>> fastdl.permutation(5, seed=0)
    array([1, 4, 2, 3, 0])
    """
    return permute.permutation(n, seed, 0)


def shuffle(*arrays: Any, seed: Seed = None, axis: int | tuple[int, ...] = 0) -> Any:
    """Shuffled copies of the arrays, all in one order: a tuple, or the array if there is one.

    `axis` is the axis of the rows, or a tuple with one for each array.

    >>> letters, numbers = fastdl.shuffle(list("abc"), [0, 1, 2], seed=1)
    >>> ["abc"[number] for number in numbers] == letters.tolist()
    True
    """
    data = Dataset(arrays, axis)
    return data.take(permute.permutation(data.rows, seed, 0))
