"""PyTorch's optimizers and BatchNorm layers on fastdl's kernels: changing the import is enough.

Each takes PyTorch's arguments and keeps PyTorch's state. PyTorch's own code runs wherever the
kernels do not apply, and `explain` says where that happened and why.
"""

from fastdl import _pickles
from fastdl.torch.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d, convert_batchnorm
from fastdl.torch.optim import SGD, Adam, AdamW, RMSprop
from fastdl.torch.report import Entry, Report, explain

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Entry",
    "RMSprop",
    "Report",
    "convert_batchnorm",
    "explain",
]

_pickles.publish(__name__, __all__)
