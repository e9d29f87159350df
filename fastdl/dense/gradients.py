"""The gradients of a network's loss on batches of one data set."""

import numpy as np

from fastdl._core.buffers import zeros_beside
from fastdl._core.types import Array
from fastdl.dense.blas import Split
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.network import Network
from fastdl.dense.tape import Tape

# An epoch has at most three sizes of batch. A growing batch would otherwise pile up buffers.
_MAX_TAPES = 3


class Gradients:
    """Holds the gradients in `grads`, which nests like the network's parameters.

    Args:
        seed: Decides the dropout masks.
    """

    def __init__(self, network: Network, examples: Examples, seed: int) -> None:
        self.network, self._seed = network, seed
        self.examples = examples._replace(X=_with_contiguous_rows(examples.X))
        self.grads = {name: list(zeros_beside(group)) for name, group in network.params.items()}
        self._tapes: dict[tuple[int, float, Split], Tape] = {}
        self._bound_arrays: list[Array] = []

    def follow_replaced_arrays(self) -> None:
        """Notices parameters that the user has replaced, since tapes are bound to the old ones."""
        arrays = [array for group in self.network.params.values() for array in group]
        if list(map(id, arrays)) != list(map(id, self._bound_arrays)):
            self._tapes, self._bound_arrays = {}, arrays

    def tape_for(self, batch_size: int, dropout: float, split: Split) -> Tape:
        """The tape whose `run` fills `grads` for a batch of this size."""
        key = batch_size, dropout, split
        if key not in self._tapes:
            if len(self._tapes) == _MAX_TAPES:
                self._tapes.clear()
            self._tapes[key] = Tape(
                self.network,
                self.grads,
                self.examples,
                batch_size=batch_size,
                dropout=dropout,
                seed=self._seed,
                split=split,
            )
        return self._tapes[key]

    def usable_rows(self, rows: Array) -> Array:
        """Leaves out rows of weight 0 where they would distort BatchNorm's statistics."""
        sample_weight = self.examples.sample_weight
        if sample_weight is None or not self.network.has_batchnorm:
            return rows
        usable: Array = rows[sample_weight[rows] > 0]
        return usable


def _with_contiguous_rows(X: Matrix) -> Matrix:
    """Copies a column-major array, whose rows would cost a cache miss per value in every epoch.

    A memory map stays where it is, since it may be larger than memory.
    """
    if not isinstance(X, np.ndarray) or not abs(X.strides[1]) > abs(X.strides[0]) > 0:
        return X
    return X if _is_memory_map(X) else np.ascontiguousarray(X)


def _is_memory_map(array: object) -> bool:
    if isinstance(array, np.memmap):
        return True
    return isinstance(array, np.ndarray) and _is_memory_map(array.base)
