"""What runs in a library's own process: one contender's turn at one workload."""

import ctypes
import gc
import statistics
import time
import timeit

import psutil

import fastdl
from bench.harness.contender import Call
from bench.workloads import WORKLOADS, contenders_for

DEFAULT_THREADS = fastdl.get_num_threads()
WARM_UP_SECONDS = 0.03
KERNEL_TURN_SECONDS = 0.04
WHOLE_JOB_TURN_SECONDS = 0.25
# Short calls are timed in groups of about this length, so that reading the clock does not count.
SAMPLE_SECONDS = 0.001
# A call this long gains nothing from warm caches, so its warm-up serves as its turn.
LONG_CALL_SECONDS = 0.25
# With less than this share of memory free, a contender rebuilds its inputs for each turn.
SPARE_MEMORY = 0.25

_prepared: dict[tuple[str, str], list[Call]] = {}


def take_turn(workload_id: str, name: str) -> list[float]:
    """The seconds of a call, for each way in which the contender can do the work."""
    key = (workload_id, name)
    if key not in _prepared:
        _prepared[key] = _prepare(workload_id, name)
    workload = WORKLOADS[workload_id]
    is_main_job = workload.whole_job and workload.kind == "main"
    turn_seconds = WHOLE_JOB_TURN_SECONDS if is_main_job else KERNEL_TURN_SECONDS
    times = [_median_seconds(call, turn_seconds) for call in _prepared[key]]
    memory = psutil.virtual_memory()
    if memory.available < SPARE_MEMORY * memory.total:
        del _prepared[key]
        _return_free_memory()
    return times


def end_workload() -> None:
    _prepared.clear()
    _return_free_memory()


def _prepare(workload_id: str, name: str) -> list[Call]:
    workload = WORKLOADS[workload_id]
    fastdl.set_num_threads(DEFAULT_THREADS)
    ways = contenders_for(workload)[name](workload)
    calls = [way if isinstance(way, Call) else Call(way) for way in ways]
    for call in calls:
        _sample(call, count=1)  # Compiles it, and faults its memory in.
    return calls


def _return_free_memory() -> None:
    """The allocator is set to keep its pages, but the other libraries' processes need them."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _sample(call: Call, count: int) -> float:
    return timeit.timeit(call.function, call.before or "pass", number=count) / count


def _median_of_samples(call: Call, count: int, duration: float) -> float:
    deadline = time.perf_counter() + duration
    samples = [_sample(call, count)]
    while time.perf_counter() < deadline:
        samples.append(_sample(call, count))
    return statistics.median(samples)


def _median_seconds(call: Call, turn_seconds: float) -> float:
    fastdl.set_num_threads(call.threads or DEFAULT_THREADS)
    seconds = _median_of_samples(call, count=1, duration=WARM_UP_SECONDS)
    if seconds > LONG_CALL_SECONDS:
        return seconds
    count = 1 if call.before else max(1, round(SAMPLE_SECONDS / seconds))
    return _median_of_samples(call, count, turn_seconds)
