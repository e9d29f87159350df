"""PyTorch's memory and threads, as the kernels take them."""

import os
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from fastdl._core.dlpack import Exchange
from fastdl._core.runtime import Team
from fastdl._core.types import Array

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # A subclass may not mean what its memory says.
FLOATS = (torch.float32, torch.float64)

# PyTorch's threads spin between its operations, so ours would get no core.
team = Team(os.fsencode(torch._C.__file__), torch.get_num_threads)
exchange = Exchange(torch.Tensor)
array_of = exchange.view


def is_traced() -> bool:
    """Whether PyTorch is recording or transforming operations, which would miss the kernels."""
    return bool(
        is_compiling()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
    )


def is_plain(tensor: Any) -> bool:
    """Whether the tensor is float32 or float64 values in this process's memory, and no more."""
    return bool(
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.dtype in FLOATS
        and tensor.layout is torch.strided
        and not tensor.is_neg()
    )


def has_memory(tensor: Any) -> bool:
    """A tensor can look plain, yet be a batch of gradients, a symbolic zero, or unaligned."""
    try:
        address = is_plain(tensor) and tensor.data_ptr()
        return bool(address) and address % tensor.itemsize == 0
    except RuntimeError:
        return False


def optional_array(tensor: Any) -> Array | None:
    return None if tensor is None else array_of(tensor)
