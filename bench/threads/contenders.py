"""A kernel between matrix products, whose BLAS threads keep spinning on the same cores."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastdl
from bench.harness.contender import Call, Calls, Contenders, input_array, noise
from bench.harness.workload import Workload
from bench.workloads import WORKLOADS, contenders_for


def product(workload: Workload) -> Callable[[], object]:
    a, b, out = (noise(shape, workload) for shape in [(128, 784), (784, 256), (128, 256)])
    return functools.partial(np.matmul, a, b, out)


def kernel(workload_id: str) -> Any:
    """fastdl's function for a row of another topic. For an epoch, it makes the next batch."""
    workload = WORKLOADS[workload_id]
    if workload.topic != "data":
        return next(contenders_for(workload)["fastdl"](workload))
    batches = fastdl.Batches(input_array(workload), batch_size=workload.spec["batch"], seed=0)
    return itertools.chain.from_iterable(itertools.repeat(batches)).__next__


def product_alone(workload: Workload) -> Calls:
    yield product(workload)


def kernel_alone(workload: Workload) -> Calls:
    yield Call(kernel(workload.spec["kernel"]), threads=1)


def alternating(workload: Workload, threads: int | None = None) -> Calls:
    first, second = product(workload), kernel(workload.spec["kernel"])
    yield Call(lambda: (first(), second()), threads=threads)


CONTENDERS: Contenders = {
    "Real loop": {
        "fastdl": alternating,
        "fastdl, one thread": functools.partial(alternating, threads=1),
        "fastdl, kernel alone on one thread": kernel_alone,
        "products, NumPy": product_alone,
    },
}
