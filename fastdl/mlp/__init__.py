"""`MLP`: prepares data, trains a dense network on it, and keeps the history and checkpoints.

Data flows one way. `model` hands the user's arguments to `encoding`, which returns `Examples`.
`fitting` passes those to the loop in `training`, which runs batches through `fastdl.dense`.
"""

from fastdl import _pickles
from fastdl.mlp.history import History
from fastdl.mlp.model import MLP
from fastdl.mlp.training import DivergenceError

__all__ = ["MLP", "DivergenceError", "History"]

_pickles.publish(__name__, ["History"])
