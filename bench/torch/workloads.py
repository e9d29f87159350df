"""The rows of `fastdl.torch`: whole training steps, optimizer steps, and BatchNorm layers."""

import math
import random

from bench.harness.workload import (
    Spec,
    Workload,
    random_array,
    random_row,
    random_shape,
    random_width,
    size_class,
)
from bench.norm.workloads import name_of

# The models of models.py, with their approximate numbers of parameters.
FROM_SCRATCH = {"MLP": 270_000, "transformer": 1_050_000, "ResNet-18": 11_700_000}
PRETRAINED = {"distilbert/distilgpt2": 82_000_000, "microsoft/resnet-50": 25_600_000}
BATCHNORM = "PyTorch BatchNorm layer"


def whole_step_row(model: str, optimizer: str) -> Workload:
    spec = {"model": model, "optimizer": optimizer}
    return Workload("torch", "PyTorch whole step", model, spec, whole_job=True, try_compile=True)


def model_step_row(model: str, optimizer: str) -> Workload:
    arrays_per_parameter = 4 if optimizer.startswith("Adam") else 3
    size = size_class([4 * (FROM_SCRATCH | PRETRAINED)[model]], arrays_per_parameter)
    # Compiling takes time for each tensor. On a large model, PyTorch's fused steps already run at
    # the speed of memory, but it has no fused RMSprop.
    could_win = optimizer == "RMSprop" or model == "MLP"
    spec = {"model": model, "optimizer": optimizer}
    operation = f"PyTorch {optimizer}.step"
    return Workload("torch", operation, model, spec, size=size, try_compile=could_win)


def awkward_step_row(optimizer: str, name: str, spec: Spec) -> Workload:
    spec = spec | {"optimizer": optimizer}
    return Workload("torch", f"PyTorch {optimizer}.step", name, spec, kind="extra")


def batchnorm_row(channels: int, side: int, channels_last: bool) -> Workload:
    shape = (32, channels, side, side)
    spec = {"shape": shape, "channels_last": channels_last}
    size = size_class([4 * math.prod(shape)], copies=4)  # x, y, dy and dx.
    return Workload("torch", BATCHNORM, name_of(spec), spec, size=size, try_compile=True)


def random_rows() -> list[Workload]:
    rng = random.Random(0)
    rows = []
    for count in [10**exponent for exponent in range(1, 9)]:
        spec = random_array(rng, count, ndim=rng.randint(2, 5))
        channels_last = len(spec["shape"]) > 3 and rng.random() < 0.5
        rows.append(random_row("torch", BATCHNORM, spec | {"channels_last": channels_last}))

        optimizer = rng.choice(["Adam", "SGD", "RMSprop"])
        tensors = min(random_width(rng, 200), count // 10)
        shape = random_shape(rng, count / tensors, ndim=2)
        spec = {"optimizer": optimizer, "tensors": tensors, "shape": shape, "dtype": spec["dtype"]}
        rows.append(random_row("torch", f"PyTorch {optimizer}.step", spec))
    return rows


WORKLOADS = [
    *(whole_step_row(model, "Adam") for model in FROM_SCRATCH),
    *(whole_step_row(model, "AdamW") for model in PRETRAINED),
    *(model_step_row(model, kind) for kind in ("SGD", "RMSprop", "Adam") for model in FROM_SCRATCH),
    *(model_step_row(model, "AdamW") for model in PRETRAINED),
    awkward_step_row(
        "AdamW",
        "20 tensors of 256x256, and one in float16",
        {"tensors": 20, "shape": (256, 256), "add_float16": True},
    ),
    awkward_step_row("AdamW", "transformer in bfloat16", {"model": "transformer in bfloat16"}),
    awkward_step_row("SGD", "the 2,000 columns of a matrix", {"columns_of": (500, 2000)}),
    *(
        batchnorm_row(channels, side, channels_last)
        for channels, side in [(64, 112), (64, 56), (128, 28), (256, 14), (512, 7)]
        for channels_last in (False, True)
    ),
    *random_rows(),
]
