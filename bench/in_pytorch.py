"""`fastdl.torch` beside PyTorch's own classes, in loops where PyTorch's threads are spinning."""

import functools
from typing import Any

from bench.common import Calls, Contender, noise
from bench.workloads import Workload


def resnet18() -> Any:
    from torch import nn

    def convolution(inputs: int, outputs: int, size: int, stride: int) -> list[Any]:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [layer, nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int) -> None:
            super().__init__()
            stride = outputs // inputs
            first = convolution(inputs, outputs, 3, stride)
            self.main = nn.Sequential(*first, nn.ReLU(True), *convolution(outputs, outputs, 3, 1))
            self.skip = nn.Sequential(*convolution(inputs, outputs, 1, 2) if stride > 1 else [])

        def forward(self, x: Any) -> Any:
            return (self.main(x) + self.skip(x)).relu_()

    stem = [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def model_and_batch(name: str) -> tuple[Any, Any]:
    import torch
    from torch import nn

    if name == "ResNet-18":
        last = torch.channels_last  # PyTorch's faster layout on a CPU.
        return resnet18().to(memory_format=last), torch.randn(8, 3, 224, 224).to(memory_format=last)
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
        layers = nn.Embedding(1000, 128), nn.TransformerEncoder(layer, 4), nn.Linear(128, 1000)
        return nn.Sequential(*layers), torch.randint(1000, (8, 64))
    hidden = [(nn.Linear(n, 256), nn.BatchNorm1d(256), nn.ReLU()) for n in (784, 256)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(256, 10)), torch.randn(128, 784)


def optimizer_for(workload: Workload, params: Any, ours: bool) -> Any:
    import torch

    import fastdl.torch

    kind = next((name for name in ("SGD", "RMSprop") if name in workload.operation), "Adam")
    options: dict[str, Any] = {"momentum": 0.9} if kind == "SGD" else {}
    if ours:
        return getattr(fastdl.torch, kind)(params, lr=1e-4, **options)
    options["foreach" if kind == "RMSprop" else "fused"] = True
    return getattr(torch.optim, kind)(params, lr=1e-4, **options)


def random_tensor(workload: Workload) -> Any:
    import torch

    shape = workload.spec["shape"]
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    layout = last if workload.spec.get("channels_last") else torch.contiguous_format
    return torch.from_numpy(noise(shape, workload)).clone(memory_format=layout)


def lone_step(workload: Workload, ours: bool) -> Calls:
    params = [random_tensor(workload) for _ in range(workload.spec["tensors"])]
    for param in params:
        param.grad = param.clone()
    yield optimizer_for(workload, params, ours).step


def training_step(workload: Workload, ours: bool) -> Calls:
    import torch

    import fastdl.torch

    model, batch = model_and_batch(workload.spec["model"])
    optimizer = optimizer_for(workload, model.parameters(), ours)
    if ours:
        fastdl.torch.convert_batchnorm(model)
    targets = model(batch).detach().normal_()

    def gradients() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), targets).backward()

    if workload.operation == "PyTorch whole step":
        yield lambda: (gradients(), optimizer.step())
    else:
        step = functools.partial(optimizer.step)
        vars(step)["untimed_setup"] = gradients
        yield step


def batchnorm(workload: Workload, ours: bool) -> Calls:
    """Each call follows the operation that makes x, which leaves it cached and threads spinning."""
    import torch

    import fastdl.torch

    source, dy, inputs = random_tensor(workload), random_tensor(workload), []
    features, name = source.shape[1], f"BatchNorm{max(source.dim() - 2, 1)}d"
    layer = getattr(fastdl.torch if ours else torch.nn, name)(features, dtype=source.dtype)
    kernel = None if workload.drawn else torch.randn(features, features, 1, 1)

    def produce() -> None:
        x = source * 2 if kernel is None else torch.nn.functional.conv2d(source, kernel)
        inputs[:] = [x.requires_grad_()]

    def both_passes() -> None:
        torch.autograd.grad(layer(inputs[0]), [*inputs, layer.weight, layer.bias], dy)

    vars(both_passes)["untimed_setup"] = produce
    yield both_passes


def contender(workload: Workload, ours: bool) -> Calls:
    spec = workload.spec
    make = training_step if "model" in spec else lone_step if "tensors" in spec else batchnorm
    return make(workload, ours)


CONTENDERS: dict[str, Contender] = {
    "fastdl.torch": functools.partial(contender, ours=True),
    "PyTorch": functools.partial(contender, ours=False),
}
