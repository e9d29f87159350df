"""Fast CPU kernels for the hot loops of neural-network training, on NumPy arrays."""

from importlib.util import find_spec as _find_spec

if _find_spec("fastdl._core.runtime") is None:
    raise ImportError(
        f"fastdl's kernels are not compiled for this Python in {__path__[0]}. Run `make build` "
        "in the checkout, or run `pip install .` there and import fastdl from another folder."
    )

from fastdl import _pickles, caffe, init, reference, schedules
from fastdl._core.config import (
    clear_output_cache,
    get_num_threads,
    set_num_threads,
    set_output_cache,
    show_config,
)
from fastdl._core.version import __version__ as __version__
from fastdl.data.batches import Batches
from fastdl.data.shuffling import permutation, shuffle, take
from fastdl.mlp import MLP, DivergenceError
from fastdl.norm.folding import fold_batchnorm
from fastdl.norm.functions import Saved, batchnorm_backward, batchnorm_forward, batchnorm_inference
from fastdl.norm.layer import BatchNorm
from fastdl.norm.standardizer import Standardizer
from fastdl.optim import (
    EMA,
    SGD,
    Adam,
    AdamW,
    Momentum,
    Optimizer,
    RMSprop,
    adam_update,
    momentum_update,
    rmsprop_update,
    sgd_update,
)
from fastdl.storage import load, save

__all__ = [
    "EMA",
    "MLP",
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm",
    "Batches",
    "DivergenceError",
    "Momentum",
    "Optimizer",
    "RMSprop",
    "Saved",
    "Standardizer",
    "adam_update",
    "batchnorm_backward",
    "batchnorm_forward",
    "batchnorm_inference",
    "caffe",
    "clear_output_cache",
    "fold_batchnorm",
    "get_num_threads",
    "init",
    "load",
    "momentum_update",
    "permutation",
    "reference",
    "rmsprop_update",
    "save",
    "schedules",
    "set_num_threads",
    "set_output_cache",
    "sgd_update",
    "show_config",
    "shuffle",
    "take",
]

_pickles.publish(__name__, __all__)
_pickles.register_moved_names()
