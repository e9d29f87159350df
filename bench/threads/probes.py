"""The kernels with more threads than cores, and beside a process that keeps a core busy."""

import subprocess
import sys
import time
from collections.abc import Callable

import fastdl
from bench.harness.markdown import microseconds, table
from bench.threads.contenders import kernel

KERNELS = ["Adam: 784-256-256-10", "Adam: 2^25 values", "BatchNorm forward: 64x512x7x7"]


def _mean_seconds(function: Callable[[], object]) -> float:
    """The mean over a second, since a median would hide the stalls that are in question."""
    function()
    count = 0
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 1:
        function()
        count += 1
    return elapsed / count


def contention() -> str:
    functions = [kernel(workload_id) for workload_id in KERNELS]
    cores = fastdl.get_num_threads()
    columns = {}

    def add_column(title: str, threads: int) -> None:
        fastdl.set_num_threads(threads)
        columns[title] = [microseconds(_mean_seconds(function)) for function in functions]

    for threads in (1, cores, 8 * cores):
        add_column(f"threads: {threads}", threads)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for threads in (1, cores):
                add_column(f"a core busy, threads: {threads}", threads)
        finally:
            busy.kill()
    return table(["mean µs", *columns], map(list, zip(KERNELS, *columns.values(), strict=True)))
