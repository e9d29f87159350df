"""A workload is one row of the benchmarks: an operation, and the inputs to time it on."""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from typing import Any, Literal

Shape = tuple[int, ...]
Spec = dict[str, Any]

SMALL, CACHE_SIZED, BEYOND_CACHE = SIZES = ("small", "cache-sized", "beyond the cache")
SMALL_BYTES = 64 * 2**10
CACHE_BYTES = 32 * 2**20


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row.

    Attributes:
        topic: The folder whose `contenders.py` can run it.
        operation: Its key in that file's `CONTENDERS`, and the title of its table.
        name: Its label in that table.
        spec: Whatever the contenders need to build the inputs.
        kind: "main" rows make the summary, "extra" rows show options and awkward inputs, and
            "random" rows look for slow cases.
        size: For a kernel, which of `SIZES` it is averaged with.
        whole_job: Whether it is something that a user waits for, such as an epoch.
        try_compile: Whether `torch.compile` could win here, and so is worth its compile time.
    """

    topic: str
    operation: str
    name: str
    spec: Spec
    kind: Literal["main", "extra", "random"] = "main"
    size: str | None = None
    whole_job: bool = False
    try_compile: bool = False

    @property
    def id(self) -> str:
        return f"{self.operation}: {self.name}"

    @property
    def description(self) -> str:
        """What a pattern on the command line is matched against."""
        return f"{self.topic} {self.id} {self.kind}"


def size_class(array_bytes: Sequence[int], copies: int) -> str:
    """Which of `SIZES` a kernel has, if it reads or writes `copies` arrays like each of these."""
    if copies * sum(array_bytes) > CACHE_BYTES:
        return BEYOND_CACHE
    return SMALL if max(array_bytes) < SMALL_BYTES else CACHE_SIZED


def dense_network(*widths: int) -> list[Shape]:
    """The shapes of the weights and biases."""
    shapes: list[Shape] = []
    for inputs, outputs in itertools.pairwise(widths):
        shapes += [(inputs, outputs), (outputs,)]
    return shapes


def shape_label(shape: Shape) -> str:
    return "x".join(map(str, shape))


# The numbers of values in random rows: every half decade from 10 to 10^8.
RANDOM_COUNTS = [10 ** (1 + step / 2) for step in range(15)]
# Above this, 8-byte values would not fit in memory once for each library.
MOST_WIDE_VALUES = 5e7


def random_shape(rng: random.Random, count: float, ndim: int) -> Shape:
    """A shape of about `count` values."""
    shares = [rng.random() + 0.1 for _ in range(ndim)]
    return tuple(max(2, round(count ** (share / sum(shares)))) for share in shares)


def random_array(rng: random.Random, count: float, ndim: int) -> Spec:
    """The shape and the float dtype of an array of about `count` values."""
    dtype = rng.choice(["float32", "float64"]) if count < MOST_WIDE_VALUES else "float32"
    return {"shape": random_shape(rng, count, ndim), "dtype": dtype}


def random_width(rng: random.Random, most: int) -> int:
    """From 4 to `most`, uniform in its logarithm."""
    return round(4 * (most / 4) ** rng.random())


def random_row(topic: str, operation: str, spec: Spec) -> Workload:
    name = ", ".join(f"{key} {value}" for key, value in spec.items())
    return Workload(topic, operation, name, spec, kind="random")


def random_matrix_rows(topic: str, *operations: str) -> list[Workload]:
    """Four random matrices for each operation, from tiny to large."""
    rows = []
    for operation in operations:
        rng = random.Random(operation)
        for count in (10, 10**3, 10**5, 10**7):
            rows.append(random_row(topic, operation, random_array(rng, count, ndim=2)))
    return rows
