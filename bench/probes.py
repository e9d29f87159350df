"""Measurements that are not races against a peer: `python -m bench.probes NAME`."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import fastdl
from bench import batchnorm, optim, report, shuffle
from bench.breakdown import breakdown
from bench.workloads import WORKLOADS


def accuracy() -> str:
    import torch

    rng, rows = np.random.default_rng(0), []
    for name, shape, mean, deviation in [
        ("ordinary, 4096x64", (4096, 64), 0, 1),
        ("ordinary, 32x16x28x28", (32, 16, 28, 28), 0, 1),
        ("mean 10⁴ and deviation 1, 4096x64", (4096, 64), 1e4, 1),
        ("10⁷ rows of 4", (10**7, 4), 1, 1),
    ]:
        x, dy = rng.normal(mean, deviation, shape).astype("f"), rng.normal(size=shape).astype("f")
        results = []
        for module, dtype in [(fastdl.reference, "d"), (fastdl, "f")]:
            y, saved = module.batchnorm_forward(x.astype(dtype))
            results.append([y, *module.batchnorm_backward(dy, saved)[:2]])
        leaf, layer = torch.tensor(x, requires_grad=True), torch.nn.BatchNorm1d(shape[1])
        output = torch.nn.functional.batch_norm(leaf, None, None, layer.weight, layer.bias, True)
        grads = torch.autograd.grad(output, [leaf, layer.weight], torch.from_numpy(dy))
        exact, ours, theirs = *results, [each.detach().numpy() for each in (output, *grads)]
        scales = [1, 1, abs(exact[2]).max()]
        errors = [
            abs(own[k] - exact[k]).max() / scales[k] for k in range(3) for own in (ours, theirs)
        ]
        rows.append([name, *(f"{error:.1e}" for error in errors)])
    columns = [f"{part}, {who}" for part in ("y", "dx", "dγ") for who in ("fastdl", "PyTorch")]  # noqa: RUF001
    return report.table(["data", *columns], rows)


def extra_memory_of_batchnorm(shape: tuple[int, ...]) -> float:
    x, y, dx = (np.full(shape, value, np.float32) for value in (1, 2, 3))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fastdl.batchnorm_backward(y, fastdl.batchnorm_forward(x, relu=True, out=y)[1], out=dx)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / x.nbytes


def memory() -> str:
    shapes = [(32768, 1024), (10**7, 3), (64, 256, 56, 56), (2048, 512, 7, 7), (256, 200_000)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_processes:
        shares = fresh_processes.map(extra_memory_of_batchnorm, shapes, chunksize=1)
    rows = (
        ["x".join(map(str, s)), f"{share:.2%}"] for s, share in zip(shapes, shares, strict=True)
    )
    return report.table(["BatchNorm, both passes", "peak memory beyond x, y and dx, of x"], rows)


def memory_map() -> str:
    count, width = 1_500_000, 784
    with tempfile.NamedTemporaryFile() as file:
        X = np.memmap(file, np.float32, "w+", shape=(count, width))
        X[...] = np.arange(count, dtype=np.float32)[:, None]
        X.flush()
        seen, batches = np.zeros(count, np.uint8), fastdl.Batches(X, batch_size=128, seed=0)
        tracemalloc.start()
        for batch in batches:
            seen[batch[:, -1].astype(int)] += 1
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        seconds = timeit.timeit(lambda: shuffle.consume(batches), number=1)
    return (
        f"An epoch over a memory map of {count:,} rows of {width} ({X.nbytes / 2**30:.1f} GiB, "
        f"in the page cache) delivered {(seen == 1).sum():,} rows exactly once, at "
        f"{seconds / count * 1e9:.0f} ns a row. It allocated at most {peak / 1e6:.1f} MB, of "
        f"which the order is {count * 8e-6:.1f}."
    )


def mean_time(call: Callable[[], object]) -> float:
    """The mean, since a median would hide the stalls that are in question."""
    call()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 1:
        call()
        count += 1
    return elapsed / count


def contention() -> str:
    keys = ["Adam: 784-256-256-10", "Adam: 2^25 values", "BatchNorm forward: 64x512x7x7"]
    topics: dict[str, Any] = {"optim": optim, "batchnorm": batchnorm}
    calls = [next(topics[WORKLOADS[key].topic].ours(WORKLOADS[key])) for key in keys]
    cores, columns = fastdl.get_num_threads(), {}

    def measure(label: str, threads: int) -> None:
        fastdl.set_num_threads(threads)
        columns[label] = [report.microseconds(mean_time(call)) for call in calls]

    for threads in (1, cores, 8 * cores):
        measure(f"threads: {threads}", threads)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for threads in (1, cores):
                measure(f"a core busy, threads: {threads}", threads)
        finally:
            busy.kill()
    return report.table(["mean µs", *columns], map(list, zip(keys, *columns.values(), strict=True)))


def import_time() -> str:
    code = (
        "import time, numpy; t = time.perf_counter(); import fastdl; print(time.perf_counter() - t)"
    )
    with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", code]
        times = [float(subprocess.check_output(command, env=environment)) for _ in range(15)]
    return f"`import fastdl` adds {statistics.median(times) * 1e3:.0f} ms to NumPy's own import."


PROBES = {f.__name__: f for f in (accuracy, breakdown, contention, import_time, memory, memory_map)}

if __name__ == "__main__":
    print(PROBES[sys.argv[1]]())
