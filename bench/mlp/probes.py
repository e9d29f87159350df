"""The matrix product beside NumPy's BLAS, and two fits at once."""

import functools
import random
import statistics
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import threadpoolctl

import fastdl
from bench.harness.markdown import table, times_faster
from bench.harness.workload import Workload
from bench.mlp import contenders
from bench.workloads import matching
from fastdl.dense._product import multiply

SHAPES = 60
LARGEST_SIDE = 4096
ROUNDS = 3
TURN_SECONDS = 0.01
# OpenBLAS's threads spin for about this long after a call, and would take our pool's cores.
BLAS_SPIN_SECONDS = 0.3
# The memory orders of a and b in a layer's three products.
LAYOUTS = ["CC", "CF", "FC"]


class Product(NamedTuple):
    rows: int
    depth: int
    columns: int
    layout: str

    def operands(self, dtype: str) -> list[np.ndarray]:
        a = np.full((self.rows, self.depth), 0.5, dtype, order=self.layout[0])
        b = np.full((self.depth, self.columns), 0.5, dtype, order=self.layout[1])
        return [a, b, np.zeros((self.rows, self.columns), dtype)]


def random_products(seed: int = 0) -> list[Product]:
    """Each side is uniform in its logarithm."""
    rng = random.Random(seed)
    return [
        Product(*(round(LARGEST_SIDE ** rng.random()) for _ in range(3)), rng.choice(LAYOUTS))
        for _ in range(SHAPES)
    ]


def _seconds(call: Callable[[], object]) -> float:
    count = max(1, round(TURN_SECONDS / 5 / timeit.timeit(call, number=2)))
    return statistics.median(timeit.repeat(call, number=count, repeat=5)) / count


def speedups(shapes: list[Product], dtype: str) -> list[float]:
    """For each product, NumPy's time divided by ours."""
    operands = [shape.operands(dtype) for shape in shapes]
    rounds = []
    for _ in range(ROUNDS):
        ours = [_seconds(functools.partial(multiply, *each)) for each in operands]
        blas = [_seconds(functools.partial(np.matmul, *each)) for each in operands]
        time.sleep(BLAS_SPIN_SECONDS)
        rounds.append([blas, ours])
    blas, ours = np.median(rounds, axis=0)
    return (blas / ours).tolist()


def products() -> str:
    shapes, rows = random_products(), []
    for threads in sorted({1, fastdl.get_num_threads()}):
        fastdl.set_num_threads(threads)
        for dtype in ("float32", "float64"):
            with threadpoolctl.threadpool_limits(threads, "blas"):
                ratios = speedups(shapes, dtype)
            least, worst = min(zip(ratios, shapes, strict=True))
            rows.append(
                [
                    f"{dtype}, threads={threads}",
                    times_faster(statistics.median(ratios)),
                    f"{sum(ratio < 0.9 for ratio in ratios)} of {len(ratios)}",
                    times_faster(least),
                    "{}x{}x{}, {}".format(*worst),
                ]
            )
    return table(["speedup over np.matmul", "median", "below 0.9x", "least", "its shape"], rows)


def concurrent_fits() -> str:
    fastdl.set_num_threads(1)
    rows = []
    for workload in matching("Training epoch: (20|784-100|784-256).* main$"):
        fits = [_fit_for_a_second(workload) for _ in range(2)]
        ratios = []
        with ThreadPoolExecutor(len(fits)) as threads:
            for _ in range(ROUNDS):
                alone = timeit.timeit(fits[0], number=1)
                start = time.perf_counter()
                for done in [threads.submit(fit) for fit in fits]:
                    done.result()
                ratios.append((time.perf_counter() - start) / alone)
        rows.append([workload.name, f"{statistics.median(ratios):.2f}"])
    return table(["network", "time of two fits at once, over that of one"], rows)


def _fit_for_a_second(workload: Workload) -> Callable[[], object]:
    X, y = contenders.data(workload)
    net = fastdl.MLP(workload.spec["hidden"], batch_size=workload.spec["batch"]).fit(X, y, 1)
    epochs = max(1, round(1 / timeit.timeit(lambda: net.fit(X, y, 1), number=1)))
    return lambda: net.fit(X, y, epochs)
