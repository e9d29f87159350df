from fastdl._core.types import Array
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.network import Arrays, Network

class Chain:
    grads: Arrays
    def __init__(self, network: Network, examples: Examples, grads: Arrays, seed: int) -> None: ...
    def forward(
        self, rows: Array, step_number: int, dropout: float = 0, sums_weights: bool = False
    ) -> tuple[float, float, float]: ...
    def backward(self) -> None: ...
    def update_running_statistics(self, decay: float) -> None: ...

class Prediction:
    values: Array
    classes: Array
    losses: Array
    has_suspect_input: bool
    first_overflow: int | None
    def __init__(
        self,
        network: Network,
        X: Matrix,
        targets: Array | None = None,
        sample_weight: Array | None = None,
        *,
        values: bool = False,
        classes: bool = False,
    ) -> None: ...
