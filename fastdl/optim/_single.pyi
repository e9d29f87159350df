from numpy.typing import ArrayLike

from fastdl._core.types import Array
from fastdl.optim._rules import Rule

def update_one(
    rule: Rule,
    param: Array,
    grad: ArrayLike,
    state: tuple[Array | None, Array | None, Array | None],
    step: int,
    lr: float,
    weight_decay: float,
) -> None: ...
