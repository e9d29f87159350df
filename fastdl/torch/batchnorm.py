"""The BatchNorm layers. Their constructors, parameters and buffers are PyTorch's own."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling

from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.torch.bridge import PLAIN_TYPES, array_of, has_memory, is_traced, optional_array, team

Model = TypeVar("Model")
# Below this, crossing from PyTorch to the kernels and back costs more than they save.
MIN_VALUES = 1 << 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Normalize(torch.autograd.Function):  # type: ignore[misc]
    """Gives y its place in the graph. `results` is (y, saved, eps, frozen)."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, results: tuple[Any, ...]) -> Any:
        y, saved, ctx.eps, ctx.frozen = results
        # Only autograd holds x, so that its checks of versions, and checkpointing, work.
        ctx.save_for_backward(x, weight)
        ctx.statistics = saved._with_x(None)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        (x, weight), saved, wanted = ctx.saved_tensors, ctx.statistics, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or is_traced() or not (has_memory(dy) and has_memory(x)):
            # PyTorch's own backward can be differentiated again.
            mean, var = (torch.tensor(values, dtype=x.dtype) for values in (saved.mean, saved.var))
            grads = torch.ops.aten.native_batch_norm_backward(
                dy, x, weight, mean, var, mean, (var + ctx.eps).rsqrt(),
                not ctx.frozen, ctx.eps, list(wanted),
            )  # fmt: skip
        else:
            with team:
                arrays = kernels.backward(array_of(dy), saved._with_x(array_of(x)), None)
            grads = map(torch.from_numpy, arrays)
        return *(grad if needed else None for grad, needed in zip(grads, wanted, strict=True)), None


class _OnKernels(nn.modules.batchnorm._BatchNorm):  # type: ignore[misc]
    def __prepare_scriptable__(self) -> Any:
        """`torch.jit.script` compiles PyTorch's own layer in its place, on the same tensors."""
        twin = copy.copy(self)
        twin.__class__ = next(kind for kind in _OURS if isinstance(self, kind))
        return twin if type(self) in _OURS.values() else self

    def forward(self, input: Any) -> Any:
        if isinstance(input, torch.fx.Proxy):  # Stay one node of the graph, as PyTorch's layers do.
            tracer = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        # Size comes early, since a small layer's time is all in such checks.
        recorded = type(input) not in PLAIN_TYPES or is_compiling() or torch._C._is_tracing()
        if recorded or input.numel() < MIN_VALUES or is_traced() or not has_memory(input):
            return super().forward(input)
        tensors = weight, bias, mean, _ = (
            self.weight,
            self.bias,
            self.running_mean,
            self.running_var,
        )
        if not _suits_the_kernels(input, tensors):
            return super().forward(input)
        self._check_input_dim(input)
        frozen = not self.training and mean is not None
        x, gamma, beta, *running = map(optional_array, (input, *tensors))
        given = running if frozen else (None, None)
        try:
            with team:
                y, saved = kernels.forward(x, gamma, beta, 1, self.eps, False, *given, None)  # type: ignore
        except (ValueError, FloatingPointError):  # PyTorch has its own error, or result, for it.
            return super().forward(input)
        if self.training and self.track_running_stats:
            self._track(saved, *running)
        if not torch.is_grad_enabled():
            return torch.from_numpy(y)
        return _Normalize.apply(input, weight, bias, (y, saved, self.eps, frozen))

    def _track(self, saved: kernels.Saved, mean: Any, var: Any) -> None:
        take, count = self.momentum, self.num_batches_tracked
        if count is not None:
            count.add_(1)
        if take is None:
            take = 0.0 if count is None else 1 / int(count)
        if mean is not None:
            accumulate(saved, mean, var, 1 - take, take, True, False)


def _suits_the_kernels(x: Any, tensors: tuple[Any, ...]) -> bool:
    # For other layouts, PyTorch's output has an order of its own, which a later view relies on.
    return (
        (
            x.is_contiguous()
            or (
                x.dim() in _CHANNELS_LAST and x.is_contiguous(memory_format=_CHANNELS_LAST[x.dim()])
            )
        )
        and all(
            t is None or (has_memory(t) and t.dtype is x.dtype and t.stride() == (1,))
            for t in tensors
        )
        and (tensors[2] is None) == (tensors[3] is None)
        and torch.autograd.forward_ad._current_level < 0
    )


class BatchNorm1d(_OnKernels, nn.BatchNorm1d):  # type: ignore[misc]
    """`torch.nn.BatchNorm1d` on fastdl's kernels."""


class BatchNorm2d(_OnKernels, nn.BatchNorm2d):  # type: ignore[misc]
    """`torch.nn.BatchNorm2d` on fastdl's kernels."""


class BatchNorm3d(_OnKernels, nn.BatchNorm3d):  # type: ignore[misc]
    """`torch.nn.BatchNorm3d` on fastdl's kernels."""


_OURS = {nn.BatchNorm1d: BatchNorm1d, nn.BatchNorm2d: BatchNorm2d, nn.BatchNorm3d: BatchNorm3d}


def convert_batchnorm(model: Model) -> Model:
    """Puts a model's BatchNorm layers on the kernels, in place, and returns the model.

    Each layer stays the same object, with its Parameters, buffers and hooks, so an optimizer made
    earlier still works. `SyncBatchNorm`, lazy layers and other subclasses are left alone.
    """
    for module in nn.Module.modules(model):
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
    return model
