from collections.abc import Sequence
from contextlib import AbstractContextManager

from numpy.typing import ArrayLike

from fastdl._kernels.rules import Rule
from fastdl._kernels.tree import Tree
from fastdl._types import Array, Nested, Rate

def update_one(
    rule: Rule,
    param: Array,
    grad: ArrayLike,
    state: tuple[Array | None, Array | None, Array | None],
    step: int,
    lr: float,
    weight_decay: float,
) -> None: ...

class Model:
    @property
    def _tree(self) -> Tree: ...
    @property
    def _models(self) -> tuple[Array, ...]: ...
    def _bind(self, params: Nested, root: str, input_root: str) -> None: ...
    def _current(self) -> list[Array]: ...
    def _exclusively(self) -> AbstractContextManager[None]: ...

class Averager(Model):
    def __init__(self, averages: Nested) -> None: ...
    def move(self, values: Nested, share: float) -> None: ...

class Stepper(Model):
    lr: Rate
    def _configure(
        self,
        rule: Rule,
        state: tuple[tuple[Array, ...] | None, ...],
        decays: Sequence[float],
        max_grad_norm: float | None,
        steps: int,
        skips: Sequence[int],
    ) -> None: ...
    @property
    def _skipped(self) -> list[int]: ...
    @property
    def params(self) -> Nested: ...
    @property
    def steps(self) -> int: ...
    @property
    def grad_norm(self) -> float | None: ...
    @property
    def current_lr(self) -> float: ...
    def step(self, grads: Nested) -> None: ...
