"""Each function builds the same work for fastdl, for eager PyTorch and for `torch.compile`.

Where a real loop would have run other PyTorch code just before, so does the contender. That
leaves PyTorch's threads spinning, and the caches as they would be.
"""

import functools
from collections.abc import Callable
from typing import Any

from bench.harness.contender import (
    Call,
    Calls,
    Contender,
    Contenders,
    input_tensor,
    torch_compile,
    unfused_steps,
)
from bench.harness.workload import Workload
from bench.torch import proof
from bench.torch.workloads import BATCHNORM


def can_fuse(workload: Workload) -> bool:
    # The fused kernels read a tensor's memory in order, which is wrong for a column.
    return workload.spec["optimizer"] != "RMSprop" and "columns_of" not in workload.spec


def make_optimizer(workload: Workload, params: Any, library: str) -> Any:
    import torch

    import fastdl.torch

    kind = workload.spec["optimizer"]
    options: dict[str, Any] = {"momentum": 0.9} if kind == "SGD" else {}
    if library == "PyTorch" and can_fuse(workload):
        options["fused"] = True
    module = fastdl.torch if library == "fastdl" else torch.optim
    return getattr(module, kind)(params, lr=1e-4, **options)


def make_task(workload: Workload, library: str) -> tuple[Any, Callable[[], Any]]:
    import torch

    import fastdl.torch
    from bench.torch.models import TASKS

    torch.manual_seed(0)
    model, loss = TASKS[workload.spec["model"]]()
    if library == "fastdl":
        fastdl.torch.convert_batchnorm(model)
    return model, loss


def whole_step(workload: Workload, library: str) -> Calls:
    """The forward pass, the loss, the backward pass and the optimizer's step."""
    model, loss = make_task(workload, library)
    if library == "torch.compile":
        loss = torch_compile(loss)
    # A compiled model keeps the fused optimizer.
    optimizer_library = "fastdl" if library == "fastdl" else "PyTorch"
    optimizer = make_optimizer(workload, model.parameters(), optimizer_library)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    if library == "fastdl":
        step()
        proof.check_optimizer(optimizer)
        proof.check_layers(model)
    yield step


def loose_parameters(workload: Workload) -> list[Any]:
    """Parameters that belong to no model, with gradients."""
    import torch

    spec = workload.spec
    if "columns_of" in spec:
        params = list(torch.randn(spec["columns_of"]).unbind(1))
    else:
        params = [input_tensor(workload) for _ in range(spec["tensors"])]
    if spec.get("add_float16"):
        params.append(input_tensor(workload).half())
    for param in params:
        param.grad = param.clone()
    return params


def optimizer_step(workload: Workload, library: str) -> Calls:
    """The optimizer's step alone. For a model, each one follows a backward pass."""
    backward = None
    if "model" in workload.spec:
        model, loss = make_task(workload, library)
        params = list(model.parameters())

        def backward() -> None:
            model.zero_grad()
            loss().backward()

        backward()
    else:
        params = loose_parameters(workload)
    optimizer = make_optimizer(workload, params, library)
    optimizer.step()  # Creates the state, so that only the usual step is compiled.

    steps = [optimizer.step]
    if library == "fastdl":
        proof.check_optimizer(optimizer)
    elif library == "torch.compile":
        steps = [torch_compile(optimizer.step)]
    elif not can_fuse(workload):
        steps = list(unfused_steps(optimizer))
    for step in steps:
        yield Call(step, before=backward)


def batchnorm(workload: Workload, library: str) -> Calls:
    """Both passes of a layer, after the operation that makes its input."""
    import torch

    import fastdl.torch

    source, dy = input_tensor(workload), input_tensor(workload)
    features = source.shape[1]
    module = fastdl.torch if library == "fastdl" else torch.nn
    layer = getattr(module, f"BatchNorm{max(source.dim() - 2, 1)}d")(features, dtype=source.dtype)
    forward = torch_compile(layer) if library == "torch.compile" else layer
    kernel = None if workload.kind == "random" else torch.randn(features, features, 1, 1)
    x = None

    def make_input() -> None:
        nonlocal x
        x = source * 2 if kernel is None else torch.nn.functional.conv2d(source, kernel)
        x.requires_grad_()

    def both_passes() -> None:
        torch.autograd.grad(forward(x), [x, layer.weight, layer.bias], dy)

    if library == "fastdl":
        make_input()
        both_passes()
        proof.check_layers(layer)
    yield Call(both_passes, before=make_input)


def for_each_library(function: Callable[..., Calls]) -> dict[str, Contender]:
    libraries = ["fastdl", "PyTorch", "torch.compile"]
    return {library: functools.partial(function, library=library) for library in libraries}


CONTENDERS: Contenders = {
    "PyTorch whole step": for_each_library(whole_step),
    "PyTorch SGD.step": for_each_library(optimizer_step),
    "PyTorch RMSprop.step": for_each_library(optimizer_step),
    "PyTorch Adam.step": for_each_library(optimizer_step),
    "PyTorch AdamW.step": for_each_library(optimizer_step),
    BATCHNORM: for_each_library(batchnorm),
}
