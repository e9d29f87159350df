from collections.abc import Sequence
from contextlib import AbstractContextManager

from fastdl._core.types import Array, Nested, Rate
from fastdl.optim._parameters import ParameterSet
from fastdl.optim._rules import Rule

class Stepper(ParameterSet):
    lr: Rate
    def _configure(
        self,
        rule: Rule,
        state: tuple[tuple[Array, ...] | None, ...],
        decays: Sequence[float],
        max_grad_norm: float | None,
        steps: int,
        skipped: Sequence[int],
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
    def l2_penalty(self, coefficients: Nested) -> AbstractContextManager[None]: ...
    def step(self, grads: Nested) -> None: ...
