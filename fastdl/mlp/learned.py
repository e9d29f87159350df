"""Everything that an `MLP` learns or counts, from its first fit on."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastdl._core.buffers import new_weights
from fastdl._core.scalars import check_flag, check_integer, check_real
from fastdl._core.state import check_keys, copy_into
from fastdl._core.tree import Tree
from fastdl._core.types import Array, State
from fastdl.dense.network import Arrays, Network, Placement, fresh_normalization
from fastdl.mlp.inputs import Scaling
from fastdl.optim import Optimizer


class Progress:
    """How far the epoch under way has come, over a data set of `rows`."""

    def __init__(
        self, rows: int = 0, position: int = 0, cost: float = 0, weight: float = 0
    ) -> None:
        self.rows, self.position = (
            check_integer(rows, "rows", 0),
            check_integer(position, "position", 0),
        )
        self.cost, self.weight = check_real(cost, "cost"), check_real(weight, "weight")


class Learned:
    """Starts with weights of 0, each in Fortran or C order. `classes` is for cross-entropy only."""

    def __init__(
        self,
        widths: Sequence[int],
        fortran: Sequence[bool],
        activation: str,
        batchnorm: Placement,
        loss: str,
        standardize: bool,
        dtype: np.dtype[Any],
        make_optimizer: Callable[[Arrays], Optimizer],
    ) -> None:
        weights = [
            new_weights(shape, dtype, order)
            for shape, order in zip(itertools.pairwise(widths), fortran, strict=True)
        ]
        biases = [np.zeros(width, dtype) for width in widths[1:]]
        normalization, self.statistics = fresh_normalization(weights, batchnorm)
        self.params = {"weights": weights, "biases": biases, **normalization}
        self.optimizer = make_optimizer(self.params)
        if not isinstance(self.optimizer, Optimizer) or self.optimizer.params is not self.params:
            raise TypeError(
                "optimizer must return a fastdl optimizer of the very params it is given"
            )
        self.scaling: Scaling = (np.zeros(widths[0]), np.ones(widths[0])) if standardize else None
        self.network = Network(self.params, self.statistics, activation, batchnorm, loss)
        self.dtype = dtype
        self.widths, self.progress = list(widths), Progress()
        self.classes: Array | None = None
        self.flat_targets = False
        self.columns: list[str] | None = None

    def _arrays(self) -> State:
        return {**self.params, **self.statistics, "scaling": list(self.scaling or ())}

    def copy_arrays(self) -> State:
        return {
            name: [array.copy("K") for array in group] for name, group in self._arrays().items()
        }

    def restore_arrays(self, copies: Mapping[str, Any]) -> None:
        tree = Tree(self._arrays())
        targets, values = tree.flatten(self._arrays(), ""), tree.flatten(copies, "arrays")
        copy_into(targets, values, tree.names("arrays"))

    def state_dict(self) -> State:
        return {
            "arrays": self.copy_arrays(),
            "optimizer": self.optimizer.state_dict(),
            "progress": dict(vars(self.progress)),
            "classes": None if self.classes is None else _storable(self.classes),
            "flat_targets": self.flat_targets,
            "columns": self.columns and list(self.columns),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """For a new object: after an error, it is half loaded."""
        check_keys(state, ["arrays", "optimizer", "progress", "classes", "flat_targets", "columns"])
        self.restore_arrays(state["arrays"])
        # The network's own setting holds, even if the last fit used a function instead.
        self.optimizer.load_state_dict(state["optimizer"] | {"lr": self.optimizer.lr})
        self.progress = Progress(**state["progress"])
        self.flat_targets = check_flag(state["flat_targets"], "flat_targets")
        self.columns = state["columns"] and list(state["columns"])
        if (classes := state["classes"]) is not None:
            self.classes = (
                np.fromiter(classes, object) if isinstance(classes, list) else np.array(classes)
            )
            if self.classes.shape != (self.widths[-1],):
                raise ValueError(
                    f"the state has {self.classes.size} classes for {self.widths[-1]} outputs"
                )


def _storable(classes: Array) -> Any:
    """A file holds no array of objects, but it holds their list."""
    return classes.tolist() if classes.dtype.hasobject else classes.copy()
