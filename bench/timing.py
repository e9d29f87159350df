"""The pytest-benchmark module that `python -m bench` runs once for each library."""

import gc
import importlib
import itertools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import pytest

import fastdl
from bench.workloads import WORKLOADS

LIBRARY, PATTERN = os.environ["BENCH_LIBRARY"], os.environ["BENCH_PATTERN"]
THREADS = fastdl.get_num_threads()
SECONDS, WARM_UP_SECONDS, ROUND_SECONDS = 0.2, 0.05, 0.001
WAYS = {"Numba": 2, "bare loop": 2}  # One thread, and all.


def contenders(topic: str) -> dict[str, Any]:
    table: dict[str, Any] = importlib.import_module(f"bench.{topic}").CONTENDERS
    return table


def warm_up(call: Callable[[], object]) -> float:
    """Runs a call until it is compiled and its memory is mapped, and returns about its time."""
    call()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < WARM_UP_SECONDS:
        call()
        count += 1
    return elapsed / count


@pytest.mark.parametrize(
    ("workload", "contender", "way"),
    [
        (workload.id, contender, way)
        for workload in WORKLOADS.values()
        if re.search(PATTERN, workload.description)
        for contender in contenders(workload.topic)
        if contender.partition(",")[0] == LIBRARY
        for way in range(WAYS.get(LIBRARY, 1))
    ],
)
def test_speed(benchmark: Any, workload: str, contender: str, way: int) -> None:
    work = WORKLOADS[workload]
    gc.collect()
    fastdl.set_num_threads(THREADS)
    ways = contenders(work.topic)[contender](work)
    if (call := next(itertools.islice(ways, way, None), None)) is None:
        pytest.skip(f"{contender} has no such way to do this")
    if setup := getattr(call, "untimed_setup", None):
        seconds = warm_up(lambda: (setup(), call()))
        benchmark.pedantic(call, setup=setup, rounds=max(9, round(SECONDS / seconds)))
        return
    seconds = warm_up(call)
    iterations = max(1, round(ROUND_SECONDS / seconds))
    rounds = max(3, round(SECONDS / seconds / iterations))
    benchmark.pedantic(call, rounds=rounds, iterations=iterations)
