"""The rows of BatchNorm's three passes, and of the layers and functions built on them."""

import math
import random

import numpy as np

from bench.harness.workload import (
    RANDOM_COUNTS,
    SMALL,
    Spec,
    Workload,
    random_array,
    random_matrix_rows,
    random_row,
    shape_label,
    size_class,
)

# How many arrays as large as x each pass reads or writes.
ARRAYS = {"BatchNorm forward": 2, "BatchNorm backward": 3, "BatchNorm inference": 2}
MAIN: list[Spec] = [
    *({"shape": shape} for shape in [(64, 100), (256, 256), (512, 1024), (8192, 1024)]),
    *(
        {"shape": shape, "channels_last": channels_last}
        for shape in [(64, 512, 7, 7), (64, 256, 14, 14), (32, 64, 56, 56)]
        for channels_last in (False, True)
    ),
]
EXTRA: list[Spec] = [
    {"shape": (256, 256), "dtype": "float64"},
    {"shape": (32, 128, 28, 28), "dtype": "float64"},
    {"shape": (1000, 333)},
    {"shape": (1_000_000, 3)},
    {"shape": (16, 50_000)},
    {"shape": (128, 512, 2, 2)},
    {"shape": (16, 3, 224, 224)},
    {"shape": (50, 40, 301)},
    {"shape": (4, 24, 16, 30, 30)},
    {"shape": (100, 5000), "axis": 0},
]


def name_of(spec: Spec) -> str:
    parts = [shape_label(spec["shape"])]
    if spec.get("channels_last"):
        parts.append("channels last")
    if "axis" in spec:
        parts.append(f"axis {spec['axis']}")
    if "dtype" in spec:
        parts.append(spec["dtype"])
    return ", ".join(parts)


def pass_row(operation: str, spec: Spec) -> Workload:
    x_bytes = math.prod(spec["shape"]) * np.dtype(spec.get("dtype", "float32")).itemsize
    size = size_class([x_bytes], ARRAYS[operation])
    if spec not in MAIN:
        return Workload("norm", operation, name_of(spec), spec, kind="extra", size=size)
    # On a small input, a compiled function's checks take longer than PyTorch's whole eager call.
    return Workload("norm", operation, name_of(spec), spec, size=size, try_compile=size != SMALL)


def random_pass_rows() -> list[Workload]:
    rng = random.Random(0)
    rows = []
    for count in RANDOM_COUNTS:
        for operation in ARRAYS:
            spec = random_array(rng, count, ndim=rng.randint(2, 5))
            layout = rng.choice([{}, {"channels_last": True}, {"axis": 0}])
            rows.append(random_row("norm", operation, spec | layout))
    return rows


WORKLOADS = [
    *(pass_row(operation, spec) for operation in ARRAYS for spec in MAIN + EXTRA),
    *random_pass_rows(),
    *random_matrix_rows("norm", "BatchNorm layer", "Caffe's layers"),
    *random_matrix_rows("norm", "Standardizer", "fold_batchnorm"),
]
