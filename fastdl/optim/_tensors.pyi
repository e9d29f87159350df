from typing import Any

from fastdl._core.dlpack import Exchange
from fastdl.optim._rules import Rule

def step_all(
    rule: Rule,
    exchange: Exchange,
    operands: tuple[list[Any] | None, ...],
    steps: list[Any],
    counted: bool,
    lr: float,
    weight_decay: float,
) -> None: ...
