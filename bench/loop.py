"""A kernel between matrix products, whose BLAS threads keep spinning on the same cores."""

import functools
import importlib
import itertools
from collections.abc import Callable

import numpy as np

import fastdl
from bench import shuffle
from bench.common import Calls, Contender, noise
from bench.workloads import WORKLOADS, Workload


def product(workload: Workload) -> Callable[[], object]:
    shapes = (128, 784), (784, 256), (128, 256)
    return functools.partial(np.matmul, *(noise(shape, workload) for shape in shapes))


def kernel(workload: Workload) -> Callable[[], object]:
    inner = WORKLOADS[workload.spec["kernel"]]
    if inner.topic != "shuffle":
        calls: Calls = importlib.import_module(f"bench.{inner.topic}").ours(inner)
        return next(calls)
    X, batch, _ = shuffle.data(inner)
    epochs = itertools.repeat(fastdl.Batches(X, batch_size=batch, seed=0))
    return itertools.chain.from_iterable(epochs).__next__


def product_alone(workload: Workload) -> Calls:
    yield product(workload)


def alternating(workload: Workload) -> Calls:
    first, second = product(workload), kernel(workload)
    yield lambda: (first(), second())


def on_one_thread(calls: Callable[[Workload], Calls]) -> Contender:
    def contender(workload: Workload) -> Calls:
        fastdl.set_num_threads(1)
        return calls(workload)

    return contender


CONTENDERS: dict[str, Contender] = {
    "fastdl, matmul": product_alone,
    "fastdl, kernel on one thread": on_one_thread(lambda workload: iter([kernel(workload)])),
    "fastdl, both on one thread": on_one_thread(alternating),
    "fastdl, both": alternating,
}
