"""Every private name of PyTorch's that the adapter uses, so that a new release affects one file."""

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

BatchNormBase = nn.modules.batchnorm._BatchNorm
# The method with which `DataParallel` makes a shallow copy of a module.
REPLICATE_METHOD = "_replicate_for_data_parallel"

count_dispatch_modes = torch._C._len_torch_dispatch_stack
fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_
fused_sgd = torch._fused_sgd_
has_function_mode = torch._C._is_torch_function_mode_enabled
has_storage = torch._C._has_storage
is_func_transform_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
without_function_modes = torch._C.DisableTorchFunction


def function_modes_only_set_device() -> bool:
    """Whether each active `TorchFunctionMode` is the one that sets the default device."""
    return all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())


def is_step_observed(optimizer: Any) -> bool:
    """Whether a hook or the profiler watches the optimizer's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0  # type: ignore[no-any-return]


def has_saved_tensor_hooks() -> bool:
    """Whether hooks see what autograd saves, as they do inside `checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def direct_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the slow wrapper that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply


def is_compiled(module: Any) -> bool:
    """Whether the module came from `torch.compile`, or its `compile` method was called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def batchnorm_tensors(layer: Any) -> tuple[Any, Any, Any, Any, Any]:
    """The layer's weight, bias, running mean, running variance and count of batches.

    Reading them as attributes would take a quarter of a small layer's time. Pruning and
    parametrizations move a tensor out of these tables, and then only the attribute is right.
    """
    params, buffers = layer._parameters, layer._buffers
    try:
        statistics = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return params["weight"], params["bias"], *statistics
    except KeyError:
        count = getattr(layer, "num_batches_tracked", None)  # Very old pickles have none.
        return layer.weight, layer.bias, layer.running_mean, layer.running_var, count


def check_batchnorm_rank(layer: Any, x: Any) -> None:
    layer._check_input_dim(x)
