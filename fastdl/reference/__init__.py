"""The specification of the kernels, in plain NumPy.

`training_step` specifies a step of `MLP`. Every other function has its kernel's name and signature.
The code is written to be read. It is slow and checks little, and fastdl never falls back on it.
"""

from fastdl.reference.batchnorm import batchnorm_backward, batchnorm_forward, batchnorm_inference
from fastdl.reference.dense import training_step
from fastdl.reference.optim import adam_update, momentum_update, rmsprop_update, sgd_update
from fastdl.reference.shuffle import permutation, take

__all__ = [
    "adam_update",
    "batchnorm_backward",
    "batchnorm_forward",
    "batchnorm_inference",
    "momentum_update",
    "permutation",
    "rmsprop_update",
    "sgd_update",
    "take",
    "training_step",
]
