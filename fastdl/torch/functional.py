"""`torch.nn.functional.batch_norm` on the kernels, with its backward pass."""

from math import inf
from typing import Any

import numpy as np
import torch

from fastdl.norm import _batchnorm as kernels
from fastdl.norm._running import accumulate
from fastdl.torch.bridge import array_of, optional_array, team, why_traced, why_unreadable
from fastdl.torch.internals import (
    direct_apply,
    has_saved_tensor_hooks,
    is_forward_ad_active,
    without_function_modes,
)
from fastdl.torch.layouts import as_input_gradient, as_output, is_dense
from fastdl.torch.records import Record

_NUMBERS = (float, int)


def try_batch_norm(
    record: Record,
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """Returns the output, or changes no tensor and returns None. `record` is told which, and why.

    The other arguments are those of `torch.nn.functional.batch_norm`.
    """
    record.reason = why_traced() or _why_settings_unsuitable(momentum, eps)
    if record.reason:
        return None
    # The mode that sets the default device would slow down every read of a tensor's attributes.
    with without_function_modes():
        record.reason = _why_tensors_unsuitable(
            x, running_mean, running_var, weight, bias, training
        )
        if record.reason:
            return None
        mean, var = optional_array(running_mean), optional_array(running_var)
        # argmin finds a NaN too, and is several times quicker than min.
        if not training and var is not None and not var[var.argmin()] >= 0:
            record.reason = "the running variance is negative or NaN"
            return None
        try:
            with team:
                y, saved = kernels.forward(
                    array_of(x),
                    optional_array(weight),
                    optional_array(bias),
                    eps=eps,
                    mean=None if training else mean,
                    var=None if training else var,
                    detect_changes=False,  # Autograd does that, with its version counters.
                )
        except FloatingPointError:  # Only a pass over the input can find this out.
            record.reason = "the variance of the input overflows float64"
            return None
        if training and mean is not None and var is not None:
            # Like PyTorch, this leaves the version counters of the running statistics alone.
            accumulate(saved, mean, var, 1 - momentum, momentum, check_finite=False)
        output = as_output(torch.from_numpy(y), x)
    record.passes = ("forward",)
    if not torch.is_grad_enabled():
        return output
    results = (output, saved, running_mean, running_var, training, eps, record)
    return _add_to_graph(x, weight, bias, results)


def _why_settings_unsuitable(momentum: object, eps: object) -> str | None:
    if not isinstance(momentum, _NUMBERS):
        return "momentum is not a Python number"
    if not (isinstance(eps, _NUMBERS) and 0 < eps < inf):
        return "eps is not a positive Python number"
    if is_forward_ad_active():
        return "forward-mode differentiation is active"
    return None


def _why_tensors_unsuitable(
    x: Any, mean: Any, var: Any, weight: Any, bias: Any, training: bool
) -> str | None:
    """This includes every mistake in the arguments, for which PyTorch raises its own error."""
    if problem := why_unreadable(x):
        return f"the input {problem}"
    # For other layouts, PyTorch's output has an order of its own, which later views rely on.
    if not is_dense(x):
        return "the input is neither contiguous nor channels-last"
    shape, dtype = x.shape, x.dtype
    if len(shape) < 2 or (training and x.numel() == shape[1]):
        return "the input has only one value per channel"
    channels = shape[1]
    for name, vector in (
        ("the running mean", mean),
        ("the running variance", var),
        ("the weight", weight),
        ("the bias", bias),
    ):
        if vector is None:
            continue
        if problem := why_unreadable(vector):
            return f"{name} {problem}"
        if vector.dtype is not dtype:
            return f"{name} and the input have different dtypes"
        if vector.stride() != (1,) or vector.numel() != channels:
            return f"{name} is not a contiguous vector with one value per channel"
    if (mean is None) != (var is None):
        return "one of the running statistics is missing"
    if mean is not None and (mean.requires_grad or var.requires_grad):
        return "a running statistic requires a gradient"
    return None


class _Normalize(torch.autograd.Function):  # type: ignore[misc]
    """Adds an output that the kernels have already computed to the autograd graph."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, results: tuple[Any, ...]) -> Any:
        output, saved, running_mean, running_var, ctx.training, ctx.eps, ctx.record = results
        # Only autograd may hold x, or checkpointing could not free it.
        ctx.statistics = saved._with_x(None)
        # `checkpoint` may run one of its two forward passes here and the other in PyTorch, so both
        # must save the same tensors in the same order.
        tensors = [x, running_mean, running_var, weight]
        if has_saved_tensor_hooks():
            statistics = _mean_and_inverse_std(saved, ctx.eps, x.dtype)
            tensors += statistics if ctx.training else [x.new_empty(0), x.new_empty(0)]
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, ...]:
        x, _, _, weight, *_ = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        reason = _why_backward_unsuitable(x, dy)
        if reason:
            ctx.record.passes = ("forward",)
            ctx.record.reason = f"in the backward pass, {reason}"
            return *_pytorch_gradients(ctx, dy, x, weight, wanted), None
        ctx.record.passes = ("forward", "backward")
        ctx.record.reason = None
        # These become `.grad`, so PyTorch allocates them: it can resize only its own memory.
        channels = x.shape[1]
        dweight = x.new_empty(channels) if wanted[1] else None
        dbias = x.new_empty(channels) if wanted[2] else None
        with team:
            gradient, _, _ = kernels.backward(
                array_of(dy),
                ctx.statistics._with_x(array_of(x)),
                dgamma=optional_array(dweight),
                dbeta=optional_array(dbias),
            )
        dx = as_input_gradient(torch.from_numpy(gradient), x, dy) if wanted[0] else None
        return dx, dweight, dbias, None


_add_to_graph = direct_apply(_Normalize)


def _why_backward_unsuitable(x: Any, dy: Any) -> str | None:
    if reason := why_traced():
        return reason
    if torch.is_grad_enabled():
        return "create_graph=True asks for gradients that can be differentiated again"
    if is_forward_ad_active():
        return "forward-mode differentiation is active"
    if problem := why_unreadable(dy):
        return f"the gradient {problem}"
    if problem := why_unreadable(x):
        return f"the saved input {problem}"
    return None


def _mean_and_inverse_std(saved: kernels.Saved, eps: float, dtype: Any) -> list[Any]:
    """The statistics in the form that PyTorch's backward pass takes."""
    inverse_std = 1 / np.sqrt(saved.var + eps)
    return [torch.from_numpy(values).to(dtype) for values in (saved.mean.copy(), inverse_std)]


def _pytorch_gradients(ctx: Any, dy: Any, x: Any, weight: Any, wanted: tuple[bool, ...]) -> Any:
    mean, inverse_std = _mean_and_inverse_std(ctx.statistics, ctx.eps, x.dtype)
    var = torch.from_numpy(ctx.statistics.var.copy()).to(x.dtype)
    gradients = torch.ops.aten.native_batch_norm_backward(
        dy,
        x,
        weight,
        running_mean=mean,
        running_var=var,
        save_mean=mean,
        save_invstd=inverse_std,
        train=ctx.training,
        eps=ctx.eps,
        output_mask=list(wanted),
    )
    return [each if needed else None for each, needed in zip(gradients, wanted, strict=True)]
