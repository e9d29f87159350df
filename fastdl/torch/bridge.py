"""Lends PyTorch's memory and threads to the kernels, and says when that is not possible.

Each `why_...` function returns a reason that `explain` can show, or None if there is no obstacle.
"""

import os
from typing import Any

import torch
from torch import strided
from torch.compiler import is_compiling

from fastdl._core.dlpack import Exchange
from fastdl._core.runtime import Team
from fastdl._core.types import Array
from fastdl.torch.internals import (
    count_dispatch_modes,
    function_modes_only_set_device,
    has_function_mode,
    has_storage,
    is_func_transform_active,
    is_jit_tracing,
)

# A subclass of these may interpret its memory differently, or have no memory at all.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.float64)

# PyTorch's threads keep the cores busy between its operations, so the kernels borrow those threads.
team = Team(os.fsencode(torch._C.__file__), torch.get_num_threads)
exchange = Exchange(torch.Tensor)
array_of = exchange.view


def why_traced() -> str | None:
    """Why PyTorch must see each operation that runs. It cannot see the kernels."""
    if is_compiling():
        return "torch.compile or torch.export is tracing the code"
    if is_jit_tracing():
        return "torch.jit.trace is tracing the code"
    if is_func_transform_active():
        return "a torch.func transform is active"
    if count_dispatch_modes():
        return "a TorchDispatchMode is active"
    # The default device affects only the functions that make new tensors.
    if has_function_mode() and not function_modes_only_set_device():
        return "a TorchFunctionMode is active"
    return None


def why_unreadable(tensor: Any) -> str | None:
    """Why the kernels cannot use the tensor's memory. The reason follows the tensor's name."""
    if type(tensor) not in PLAIN_TYPES:
        return f"is a {type(tensor).__name__}, not a plain tensor"
    if not tensor.is_cpu:
        return f"is on the {tensor.device.type} device"
    if tensor.dtype not in FLOATS:
        return f"has dtype {tensor.dtype}"
    if tensor.layout is not strided or tensor.is_nested:
        return "is sparse, nested or in another special layout"
    if tensor.is_neg():
        return "is a negated view"
    # A batch of gradients under vmap has no storage, and a symbolic zero has no address.
    if not has_storage(tensor) or not tensor.data_ptr():
        return "has no memory of its own"
    return None


def optional_array(tensor: Any) -> Array | None:
    return None if tensor is None else array_of(tensor)
