"""Dense networks, trained by the classic recipe on fastdl's kernels."""

from fastdl.mlp.descent import DivergenceError
from fastdl.mlp.history import History
from fastdl.mlp.model import MLP

__all__ = ["MLP", "DivergenceError", "History"]
