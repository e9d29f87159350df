"""Fast CPU kernels for the hot loops of neural-network training, on NumPy arrays."""

from importlib.util import find_spec as _find_spec

if _find_spec("fastdl._kernels.runtime") is None:
    raise ImportError(
        f"fastdl's kernels are not compiled for this Python in {__path__[0]}. Run `make build` "
        "in the checkout, or run `pip install .` there and import fastdl from another folder."
    )

from fastdl import caffe, init, reference, schedules
from fastdl.batches import Batches
from fastdl.batchnorm import Saved, batchnorm_backward, batchnorm_forward, batchnorm_inference
from fastdl.batchnorm_layer import BatchNorm
from fastdl.ema import EMA
from fastdl.folding import fold_batchnorm
from fastdl.mlp import MLP, DivergenceError
from fastdl.optim import SGD, Adam, AdamW, Momentum, Optimizer, RMSprop
from fastdl.runtime import (
    clear_output_cache,
    get_num_threads,
    set_num_threads,
    set_output_cache,
    show_config,
)
from fastdl.shuffling import permutation, shuffle, take
from fastdl.standardizer import Standardizer
from fastdl.storage import load, save
from fastdl.updates import adam_update, momentum_update, rmsprop_update, sgd_update

__version__ = "0.1.0"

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
