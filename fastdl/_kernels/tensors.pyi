from collections.abc import Callable
from typing import Any

from fastdl._kernels.rules import Rule
from fastdl._types import Array

def view(capsule: object) -> Array: ...
def step_all(
    rule: Rule,
    entries: list[tuple[Any, ...]],
    export: Callable[[Any], object],
    lr: float,
    weight_decay: float,
) -> None: ...
