from fastdl._core.types import Array

def activate(
    z: Array, bias: Array | None, kind: str, dropout: float = 0.0, key: int = 0
) -> None: ...
def activate_backward(
    dh: Array, h: Array, dbias: Array | None, kind: str, dropout: float = 0.0, key: int = 0
) -> None: ...
def softmax(z: Array) -> None: ...
def loss_and_gradient(
    z: Array,
    targets: Array,
    weights: Array | None,
    kind: str,
    scale: float,
    gains: Array | None = None,
    units: Array | None = None,
) -> float: ...
