from fastdl._core.types import Array
from fastdl.dense._chain import Chain
from fastdl.optim import Optimizer

def take_fused_steps(
    chain: Chain, optimizer: Optimizer, order: Array, edges: Array, l2: float, dropout: float
) -> Array: ...
