"""Builds and runs pairs of equal models, one converted and one left to PyTorch."""

import copy

import torch
from torch import nn

import fastdl.torch


def with_converted_copy(model):
    """Returns a converted copy of the model, and then the model."""
    return fastdl.torch.convert_batchnorm(copy.deepcopy(model)), model


def layer_pair(ndim=4, dtype=torch.float64, channels=6, **options):
    torch.manual_seed(0)
    layer = getattr(nn, f"BatchNorm{max(ndim - 2, 1)}d")(channels, dtype=dtype, **options)
    for param in layer.parameters():
        nn.init.normal_(param)
    return with_converted_copy(layer)


def images(dtype=torch.float64):
    return torch.randn(4, 6, 3, 5, dtype=dtype, generator=torch.Generator().manual_seed(1)) + 1


def both_passes(layer, x, call=lambda layer, x: layer(x)):
    """Returns the output, the gradients of x and of each parameter, and the layer's state."""
    x = x.detach().requires_grad_()
    y = call(layer, x)
    dy = torch.linspace(-1, 2, y.numel()).sin().view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy), layer.state_dict()]


def assert_on_kernels(model, passes=("forward", "backward")):
    outcomes = {(entry.reason, entry.passes) for entry in fastdl.torch.explain(model)}
    assert outcomes == {(None, passes)}


def assert_fell_back(model, reason, passes=()):
    (entry,) = fastdl.torch.explain(model)
    assert not entry.on_kernels
    assert reason in entry.reason
    assert entry.passes == passes
