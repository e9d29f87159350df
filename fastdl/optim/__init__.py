"""Optimizers, single updates on state that you hold, and moving averages."""

from fastdl.optim.base import Optimizer
from fastdl.optim.ema import EMA
from fastdl.optim.optimizers import SGD, Adam, AdamW, Momentum, RMSprop
from fastdl.optim.updates import adam_update, momentum_update, rmsprop_update, sgd_update

__all__ = [
    "EMA",
    "SGD",
    "Adam",
    "AdamW",
    "Momentum",
    "Optimizer",
    "RMSprop",
    "adam_update",
    "momentum_update",
    "rmsprop_update",
    "sgd_update",
]
