"""The gradients of a network's loss on batches of one data set."""

import numpy as np

from fastdl._core.buffers import zeros_beside
from fastdl._core.types import Array
from fastdl.dense._chain import Chain
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.network import Network


class Gradients:
    """Holds a `Chain` over the data, and its gradients, which nest like the network's parameters.

    Args:
        seed: Decides the dropout masks.
    """

    def __init__(self, network: Network, examples: Examples, seed: int) -> None:
        self.network = network
        self.examples = examples._replace(X=_with_contiguous_rows(examples.X))
        self.grads = {name: list(zeros_beside(group)) for name, group in network.params.items()}
        self.chain = Chain(network, self.examples, self.grads, seed)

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
