"""The BatchNorm layers. Their classes, parameters and buffers are PyTorch's own."""

import functools
from abc import ABCMeta
from typing import Any, TypeVar

from torch import nn
from torch.compiler import is_compiling
from torch.nn import functional

from fastdl.torch.bridge import PLAIN_TYPES, why_traced, why_unreadable
from fastdl.torch.functional import try_batch_norm
from fastdl.torch.internals import (
    BatchNormBase,
    batchnorm_tensors,
    check_batchnorm_rank,
    has_function_mode,
    is_jit_tracing,
)
from fastdl.torch.override import Override, has_foreign_forward, is_overridden, scripted_as
from fastdl.torch.records import record_of

Model = TypeVar("Model")
# With fewer input values, calling the kernels from PyTorch costs more than they save.
MIN_VALUES = 1 << 16
_TOO_SMALL = f"the input has fewer than {MIN_VALUES:,} values, too few for the kernels to gain"
_pytorch_forward = BatchNormBase.forward


def _forward(layer: Any, input: Any) -> Any:
    if is_compiling():  # A record would be a side effect, which not all compiled code may have.
        return _pytorch_forward(layer, input)
    record = record_of(layer)
    record.passes = ()
    # These checks come first, because a tracer would record even the query of the input's size.
    if type(input) not in PLAIN_TYPES:
        record.reason = why_traced() or f"the input {why_unreadable(input)}"
        return _pytorch_forward(layer, input)
    if (is_jit_tracing() or has_function_mode()) and (reason := why_traced()):
        record.reason = reason
        return _pytorch_forward(layer, input)

    check_batchnorm_rank(layer, input)
    weight, bias, mean, var, batch_count = batchnorm_tensors(layer)
    momentum = 0.0 if layer.momentum is None else layer.momentum
    if layer.training and not layer.track_running_stats:
        mean = var = None
    elif layer.training and batch_count is not None:
        batch_count.add_(1)
        if layer.momentum is None:  # Every batch so far has the same weight.
            momentum = 1 / float(batch_count)
    use_batch_statistics = layer.training or (mean is None and var is None)
    arguments = (input, mean, var, weight, bias, use_batch_statistics, momentum, layer.eps)

    if input.numel() < MIN_VALUES:
        record.reason = _TOO_SMALL
    elif (output := try_batch_norm(record, *arguments)) is not None:
        return output
    return functional.batch_norm(*arguments)


def _scriptable(implementation: Any) -> Any:
    def forward(self: Any, input: Any) -> Any:
        return implementation(self, input)

    return scripted_as(_pytorch_forward, forward)


class _CountsConvertedLayers(ABCMeta):
    """Makes a converted layer an instance of fastdl's class, although its type is PyTorch's.

    It derives from `ABCMeta` so that a subclass of a layer can also be an abstract base class.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        if isinstance(instance, _PYTORCH_CLASSES.get(cls, ())) and is_overridden(instance):
            return True
        return super().__instancecheck__(instance)


class _OnKernels(BatchNormBase, metaclass=_CountsConvertedLayers):  # type: ignore[misc]
    """Builds PyTorch's own layer, converted. An instance of a user's subclass keeps its class."""

    forward = _scriptable(_forward)

    @functools.wraps(BatchNormBase.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._become_pytorch_layer()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from release 0.1.0 make the layer without calling `__init__`."""
        super().__setstate__(state)
        self._become_pytorch_layer()

    def _become_pytorch_layer(self) -> None:
        if type(self) in _PYTORCH_CLASSES:
            self.__class__ = _PYTORCH_CLASSES[type(self)]
            _convert(self)


class BatchNorm1d(_OnKernels, nn.BatchNorm1d):  # type: ignore[misc]
    """Builds a `torch.nn.BatchNorm1d` that runs on fastdl's kernels, from the same arguments.

    The layer's type is exactly PyTorch's class, and `isinstance` accepts it for this class too.
    Subclasses of this class also run on the kernels.
    """


class BatchNorm2d(_OnKernels, nn.BatchNorm2d):  # type: ignore[misc]
    """Builds a `torch.nn.BatchNorm2d` that runs on fastdl's kernels, from the same arguments.

    The layer's type is exactly PyTorch's class, and `isinstance` accepts it for this class too.
    Subclasses of this class also run on the kernels.
    """


class BatchNorm3d(_OnKernels, nn.BatchNorm3d):  # type: ignore[misc]
    """Builds a `torch.nn.BatchNorm3d` that runs on fastdl's kernels, from the same arguments.

    The layer's type is exactly PyTorch's class, and `isinstance` accepts it for this class too.
    Subclasses of this class also run on the kernels.
    """


_PYTORCH_CLASSES: dict[type, Any] = {
    BatchNorm1d: nn.BatchNorm1d,
    BatchNorm2d: nn.BatchNorm2d,
    BatchNorm3d: nn.BatchNorm3d,
}
# A copy starts as a layer with no features, and then receives all the attributes of the original.
_override = Override(
    _forward,
    original=_pytorch_forward,
    constructors={theirs: (ours, (0,)) for ours, theirs in _PYTORCH_CLASSES.items()},
)


def is_converted(layer: Any) -> bool:
    return isinstance(layer, _OnKernels) or is_overridden(layer)


def why_not_convertible(layer: Any) -> str | None:
    if type(layer) not in _PYTORCH_CLASSES.values():
        return f"the layer is a {type(layer).__name__}, which convert_batchnorm leaves alone"
    if has_foreign_forward(layer):
        return "other code replaced the layer's forward method before it was converted"
    return None


def _convert(layer: Any) -> None:
    if why_not_convertible(layer) is None:
        _override.attach(layer)


def convert_batchnorm(model: Model) -> Model:
    """Puts a model's BatchNorm layers on the kernels, in place.

    Each layer stays the same object, with its class, Parameters, buffers and hooks, so an optimizer
    made earlier still works. `SyncBatchNorm`, lazy layers, other subclasses, and layers whose
    `forward` other code has replaced are left alone.

    Args:
        model: Any `torch.nn.Module`, which may be a single layer.

    Returns:
        The same model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in nn.Module.modules(model):
        _convert(module)
    return model
