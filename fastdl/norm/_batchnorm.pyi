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
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    out: Array | None = None,
    allow_single_value: bool = False,
    detect_changes: bool = True,
) -> tuple[Array, Saved]: ...
def backward(
    dy: ArrayLike,
    saved: Saved,
    out: Array | None = None,
    dgamma: Array | None = None,
    dbeta: Array | None = None,
) -> tuple[Array, Array, Array]: ...
def inference(
    x: ArrayLike,
    gamma: ArrayLike | None,
    beta: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    axis: int = 1,
    eps: float = 1e-5,
    relu: bool = False,
    out: Array | None = None,
) -> Array: ...
def moments(x: ArrayLike, axis: int) -> tuple[Array, int]: ...
