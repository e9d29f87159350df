"""What runs in each library's own process: its turn at one workload."""

import gc
import importlib
import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

import psutil

import fastdl
from bench.common import Calls
from bench.workloads import WORKLOADS

THREADS = fastdl.get_num_threads()
TURN_SECONDS, WARM_UP_SECONDS, SAMPLE_SECONDS = 0.06, 0.03, 0.001
WAYS = {"Numba": 2, "bare loop": 2}  # One thread, and all.
# With less memory free than this share, a call is made anew for each turn.
SPARE_MEMORY = 0.4


class Prepared(NamedTuple):
    call: Callable[[], object] | None  # None where the contender has no such way.
    threads: int
    source: Calls  # It may hold files open.


_prepared: dict[tuple[str, int], Prepared] = {}


def _prepare(key: str, contender: str, way: int) -> Prepared:
    workload = WORKLOADS[key]
    fastdl.set_num_threads(THREADS)
    source = contenders(workload.topic)[contender](workload)
    if call := next(itertools.islice(source, way, None), None):
        _sample(call, 1)  # Compiles it, and maps its memory.
    return Prepared(call, fastdl.get_num_threads(), source)


def _sample(call: Callable[[], object], count: int) -> float:
    return timeit.timeit(call, getattr(call, "untimed_setup", "pass"), number=count) / count


def _samples_for(seconds: float, call: Callable[[], object], count: int) -> list[float]:
    deadline, samples = time.perf_counter() + seconds, [_sample(call, count)]
    while time.perf_counter() < deadline:
        samples.append(_sample(call, count))
    return samples


def _median_time(call: Callable[[], object]) -> float:
    seconds = statistics.median(_samples_for(WARM_UP_SECONDS, call, 1))
    if seconds > 5 * TURN_SECONDS:  # No cache holds what so long a call needs.
        return seconds
    count = 1 if hasattr(call, "untimed_setup") else max(1, round(SAMPLE_SECONDS / seconds))
    return statistics.median(_samples_for(TURN_SECONDS, call, count))


def contenders(topic: str) -> dict[str, Callable[..., Calls]]:
    return importlib.import_module(f"bench.{topic}").CONTENDERS


def take_turn(library: str, key: str) -> dict[tuple[str, int], float]:
    """The seconds of each of the library's contenders, in each of its ways."""
    names = [name for name in contenders(WORKLOADS[key].topic) if name.partition(",")[0] == library]
    times = {}
    for entry in itertools.product(names, range(WAYS.get(library, 1))):
        prepared = _prepared.pop(entry, None) or _prepare(key, *entry)
        if prepared.call:
            fastdl.set_num_threads(prepared.threads)
            times[entry] = _median_time(prepared.call)
        memory = psutil.virtual_memory()
        if memory.available > SPARE_MEMORY * memory.total:
            _prepared[entry] = prepared
        del prepared
    return times


def end_workload() -> None:
    _prepared.clear()
    gc.collect()
