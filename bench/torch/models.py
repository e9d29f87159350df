"""The PyTorch models that the rows train, each with a batch and a loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# A model, and a function that runs it on its batch and returns the loss.
Task = tuple[Any, Callable[[], Any]]


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> list[Any]:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            *_convolution(inputs, outputs, size=3, stride=stride),
            nn.ReLU(inplace=True),
            *_convolution(outputs, outputs, size=3, stride=1),
        )
        shortcut = _convolution(inputs, outputs, size=1, stride=stride) if stride > 1 else []
        self.skip = nn.Sequential(*shortcut)

    def forward(self, x: Any) -> Any:
        return (self.main(x) + self.skip(x)).relu_()


def _with_random_targets(model: Any, batch: Any) -> Task:
    with torch.no_grad():
        targets = torch.randn_like(model(batch))
    return model, lambda: nn.functional.mse_loss(model(batch), targets)


def mlp() -> Task:
    layers = []
    for inputs in (784, 256):
        layers += [nn.Linear(inputs, 256), nn.BatchNorm1d(256), nn.ReLU()]
    return _with_random_targets(nn.Sequential(*layers, nn.Linear(256, 10)), torch.randn(128, 784))


def resnet18() -> Task:
    stem = [*_convolution(3, 64, size=7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    model = nn.Sequential(*stem, *map(_ResidualBlock, widths, widths[1:]), *head)
    layout = torch.channels_last  # PyTorch's faster layout on a CPU.
    batch = torch.randn(8, 3, 224, 224)
    return _with_random_targets(model.to(memory_format=layout), batch.to(memory_format=layout))


def transformer(dtype: Any = torch.float32) -> Task:
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=4)
    model = nn.Sequential(nn.Embedding(1000, 128), encoder, nn.Linear(128, 1000))
    return _with_random_targets(model.to(dtype), torch.randint(1000, (8, 64)))


def distilgpt2() -> Task:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (2, 32))
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


def resnet50() -> Task:
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    images = torch.randn(4, 3, 224, 224)
    labels = torch.randint(model.config.num_labels, (4,))
    return model, lambda: model(images, labels=labels).loss


TASKS: dict[str, Callable[[], Task]] = {
    "MLP": mlp,
    "ResNet-18": resnet18,
    "transformer": transformer,
    "transformer in bfloat16": lambda: transformer(torch.bfloat16),
    "distilbert/distilgpt2": distilgpt2,
    "microsoft/resnet-50": resnet50,
}
