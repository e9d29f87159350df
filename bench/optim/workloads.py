"""The rows of the optimizers, the update functions, `EMA` and the schedules."""

import math
import random

import numpy as np

from bench.harness.workload import (
    RANDOM_COUNTS,
    SMALL,
    Shape,
    Spec,
    Workload,
    dense_network,
    random_array,
    random_matrix_rows,
    random_row,
    size_class,
)


def resnet50() -> list[Shape]:
    kernels: list[Shape] = [(64, 3, 7, 7)]
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        kernels.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            kernels += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    shapes = []
    for kernel in kernels:
        shapes += [kernel, kernel[:1], kernel[:1]]  # A BatchNorm follows each convolution.
    return shapes + dense_network(2048, 1000)


def gpt2_small() -> list[Shape]:
    norm: list[Shape] = [(768,), (768,)]
    block = [*norm, *dense_network(768, 2304), *dense_network(768, 768)]
    block += [*norm, *dense_network(768, 3072, 768)]
    return [(50257, 768), (1024, 768), *block * 12, *norm]


NETWORK = dense_network(784, 256, 256, 10)
MAIN: dict[str, list[Shape]] = {
    "1,000 values": [(1000,)],
    "200 tensors of 512": [(512,)] * 200,
    "784-256-256-10": NETWORK,
    "2^20 values": [(2**20,)],
    "2^25 values": [(2**25,)],
    "ResNet-50": resnet50(),
    "GPT-2 small": gpt2_small(),
}
EXTRA: dict[str, Spec] = {
    "784-256-256-10, float64": {"shapes": NETWORK, "dtype": "float64"},
    "2^23 values, float64": {"shapes": [(2**23,)], "dtype": "float64"},
    "30,011 values, misaligned": {"shapes": [(30_011,)], "offset": 1},
    "3,000,017 values, misaligned": {"shapes": [(3_000_017,)], "offset": 3},
}
# A row is named after the last of its options.
OPTIONS: dict[str, list[Spec]] = {
    "Momentum": [{"weight_decay": 0.01}, {"nesterov": True}],
    "RMSprop": [{"weight_decay": 0.01}, {"centered": True}, {"momentum": 0.9}],
    "Adam": [
        {"weight_decay": 0.01},
        {"weight_decay": 0.01, "decoupled_decay": True},
        {"amsgrad": True},
        {"maximize": True},
        {"max_grad_norm": 1.0},
    ],
}


def arrays_per_parameter(optimizer: str, spec: Spec) -> int:
    """The parameter, its gradient and its state."""
    optional_state = spec.get("options", {}).keys() & {"amsgrad", "centered", "momentum"}
    return (4 if optimizer == "Adam" else 3) + len(optional_state)


def step_row(optimizer: str, name: str, spec: Spec) -> Workload:
    itemsize = np.dtype(spec.get("dtype", "float32")).itemsize
    array_bytes = [itemsize * math.prod(shape) for shape in spec["shapes"]]
    size = size_class(array_bytes, arrays_per_parameter(optimizer, spec))
    # Compiling takes time for each tensor. On a large model, PyTorch's fused steps already run at
    # the speed of memory, but it has no fused RMSprop.
    could_win = size != SMALL and (optimizer == "RMSprop" or len(array_bytes) < 10)
    if name in MAIN:
        return Workload("optim", optimizer, name, spec, size=size, try_compile=could_win)
    return Workload("optim", optimizer, name, spec, kind="extra", size=size)


def step_rows() -> list[Workload]:
    rows = []
    for optimizer, variants in OPTIONS.items():
        specs = {name: {"shapes": shapes} for name, shapes in MAIN.items()} | EXTRA
        for options in variants:
            specs[f"784-256-256-10, {list(options)[-1]}"] = {"shapes": NETWORK, "options": options}
        rows += [step_row(optimizer, name, spec) for name, spec in specs.items()]
    # The state decays towards subnormal numbers, on which arithmetic can be slow.
    for name, zero_steps in [("zero gradients", 0), ("after 3,000 zero gradients", 3000)]:
        spec = {"shapes": NETWORK, "zero_steps": zero_steps}
        rows.append(step_row("Adam", f"784-256-256-10, {name}", spec))
    return rows


def random_step_rows() -> list[Workload]:
    rng = random.Random(0)
    rows = []
    for count in RANDOM_COUNTS:
        array = random_array(rng, count, ndim=rng.randint(1, 4))
        order = rng.choice("CCF")
        spec = {"shapes": [array["shape"]], "dtype": array["dtype"], "grad_order": order}
        rows.append(random_row("optim", rng.choice(list(OPTIONS)), spec))
    return rows


WORKLOADS = [
    *step_rows(),
    Workload("optim", "SGD", "the 2,000 columns of a matrix", {"shape": (500, 2000)}, kind="extra"),
    *random_step_rows(),
    *random_matrix_rows("optim", "momentum_update", "rmsprop_update", "adam_update"),
    *random_matrix_rows("optim", "EMA.update", "EMA.update, beta 0.999"),
    random_row("optim", "schedules.cosine", {"steps": 1000}),
    # Slow cases that other seeds found.
    random_row("optim", "Momentum", {"shapes": [(9, 14, 7, 4)], "grad_order": "F"}),
    random_row("optim", "EMA.update, beta 0.999", {"shape": (1853, 5396)}),
]
