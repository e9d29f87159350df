"""The rows of permutations, of epochs of mini-batches, and of `take` and `shuffle`."""

import math
import random

import numpy as np

from bench.harness.workload import (
    MOST_WIDE_VALUES,
    RANDOM_COUNTS,
    Spec,
    Workload,
    random_matrix_rows,
    random_row,
    random_shape,
    size_class,
)

MAIN: dict[str, Spec] = {
    **{f"permutation of {n:,}": {"n": n} for n in (100, 60_000, 10**6, 10**7)},
    "epoch of 60,000x784, batch 128": {"shape": (60_000, 784), "batch": 128},
    "epoch of 2,000,000x16, batch 256": {"shape": (2_000_000, 16), "batch": 256},
}
EXTRA: dict[str, Spec] = {
    "epoch of 600,000x784, batch 128": {"shape": (600_000, 784), "batch": 128},
    "epoch of 20,000,000x16, batch 256": {"shape": (20_000_000, 16), "batch": 256},
    "epoch of 50,000x32x32x3 uint8, batch 128": {
        "shape": (50_000, 32, 32, 3),
        "batch": 128,
        "dtype": "uint8",
    },
    "epoch of 784x20,000, axis 1, batch 128": {"shape": (784, 20_000), "batch": 128, "axis": 1},
    "epoch of 60,000x784, batch 1": {"shape": (60_000, 784), "batch": 1},
    "epoch of 60,000x784, batch 32": {"shape": (60_000, 784), "batch": 32},
    "epoch of 60,000x784, one batch": {"shape": (60_000, 784), "batch": 60_000},
    "epoch of 5,000,000 uint8, batch 1,024": {
        "shape": (5_000_000,),
        "batch": 1024,
        "dtype": "uint8",
    },
    "epoch of 200x500,000, batch 4": {"shape": (200, 500_000), "batch": 4},
}
MOST_RANDOM_BATCHES = 20_000


def shuffling_row(name: str, spec: Spec) -> Workload:
    if "n" in spec:
        nbytes = 8 * spec["n"]
    else:
        nbytes = math.prod(spec["shape"]) * np.dtype(spec.get("dtype", "float32")).itemsize
    kind = "main" if name in MAIN else "extra"
    return Workload("data", "Shuffling", name, spec, kind, size=size_class([nbytes], copies=1))


def random_epoch_rows() -> list[Workload]:
    rng = random.Random(0)
    rows = []
    for count in RANDOM_COUNTS:
        # The peers would take a minute over the largest count as rows of one value.
        least_ndim = 1 if count < MOST_WIDE_VALUES else 2
        shape = random_shape(rng, count, ndim=rng.randint(least_ndim, 3))
        dtypes = ["uint8", "float32", "int64"] if count < MOST_WIDE_VALUES else ["uint8", "float32"]
        axis = rng.randrange(len(shape))
        batch = max(round(shape[axis] ** rng.random()), shape[axis] // MOST_RANDOM_BATCHES)
        spec = {"shape": shape, "dtype": rng.choice(dtypes), "axis": axis, "batch": batch}
        rows.append(random_row("data", "Shuffling", spec))
    return rows


WORKLOADS = [
    *(shuffling_row(name, spec) for name, spec in (MAIN | EXTRA).items()),
    *random_epoch_rows(),
    *random_matrix_rows("data", "take", "shuffle"),
    # A slow case that another seed found.
    random_row("data", "Shuffling", {"shape": (381, 829), "dtype": "int64", "batch": 22}),
]
