from numpy.typing import ArrayLike

from fastdl._core.types import Array

class Saved:
    @property
    def mean(self) -> Array: ...
    @property
    def var(self) -> Array: ...
    @property
    def count(self) -> int: ...
    def _with_x(self, x: Array | None) -> Saved: ...

def forward(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    axis: int,
    eps: float,
    relu: bool,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    out: Array | None,
    lone_value_allowed: bool = False,
    table: Array | None = None,
) -> tuple[Array, Saved]: ...
def new_table(features: int) -> Array: ...
def backward(
    dy: ArrayLike,
    saved: Saved,
    out: Array | None,
    dgamma: Array | None = None,
    dbeta: Array | None = None,
) -> tuple[Array, Array, Array]: ...
def inference(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    axis: int,
    eps: float,
    relu: bool,
    out: Array | None,
) -> Array: ...
def moments(x: ArrayLike, axis: int) -> tuple[Array, int]: ...
