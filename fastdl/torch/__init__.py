"""PyTorch's optimizers and BatchNorm layers on fastdl's kernels: changing the import is enough.

Each is a subclass of PyTorch's own, whose code runs wherever the kernels do not apply.
"""

from fastdl.torch.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, convert_batchnorm
from fastdl.torch.optim import SGD, Adam, AdamW, RMSprop

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "RMSprop",
    "convert_batchnorm",
]
