"""Gives BatchNorm's results the strides that PyTorch's would have.

A dimension of size 1 can have any stride, so a tensor with one can be contiguous and channels-last
at once. Later operations read those strides to choose the layout of their own results.
"""

import functools
from typing import Any

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_dense(tensor: Any) -> bool:
    """Whether the tensor is contiguous or channels-last."""
    if tensor.is_contiguous():
        return True
    channels_last = _CHANNELS_LAST.get(tensor.dim())
    return channels_last is not None and tensor.is_contiguous(memory_format=channels_last)


def as_output(y: Any, x: Any) -> Any:
    """Lays y out as PyTorch's output for the dense input x."""
    shape = x.shape
    if 1 not in shape:
        return y
    return _with_layout(y, shape, channels_last=not x.is_contiguous())


def as_input_gradient(dx: Any, x: Any, dy: Any) -> Any:
    """Lays dx out as PyTorch's gradient for the dense input x."""
    shape = x.shape
    if 1 not in shape:
        return dx
    channels_last = not x.is_contiguous()
    if dy.stride() != x.stride():
        # If dy's layout seems to differ from x's, PyTorch goes by its guess for x.
        guess = _looks_channels_last(shape, x.stride())
        if not is_dense(dy) or _looks_channels_last(shape, dy.stride()) != guess:
            channels_last = guess
    return _with_layout(dx, shape, channels_last=channels_last)


def _innermost_first(ndim: int, *, channels_last: bool) -> list[int]:
    spatial = range(ndim - 1, 1, -1)
    return [1, *spatial, 0] if channels_last else [*spatial, 1, 0]


@functools.lru_cache(maxsize=256)
def _looks_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the strides grow in channels-last order, which is how PyTorch guesses a layout."""
    if len(shape) not in _CHANNELS_LAST or strides[1] == 0:
        return False
    extent = 0
    for axis in _innermost_first(len(shape), channels_last=True):
        # With one value per example the strides tell nothing, and PyTorch guesses contiguous.
        if strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


@functools.lru_cache(maxsize=256)
def _dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    strides, extent = [0] * len(shape), 1
    for axis in _innermost_first(len(shape), channels_last=channels_last):
        strides[axis] = extent
        extent *= shape[axis]
    return tuple(strides)


def _with_layout(tensor: Any, shape: tuple[int, ...], *, channels_last: bool) -> Any:
    strides = _dense_strides(shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    layout = _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    # Autograd forbids in-place operations on a view that a custom function returns.
    return tensor.contiguous(memory_format=layout).as_strided(shape, strides).detach()
