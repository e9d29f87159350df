"""Has the libraries take turns at each workload, so that all meet the same state of the machine."""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil
from tqdm import tqdm

from bench import report, timing
from bench.workloads import WORKLOADS, Workload

PEERS = ["fastdl.torch", "PyTorch", "DeepSpeed", "JAX", "Numba", "scikit-learn", "bare loop"]
CORE_TURNS, OTHER_TURNS = 7, 3


class Process:
    """A library's own process. It is stopped between turns, or its threads would go on spinning."""

    def __init__(self) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._executor.submit(os.getpid).result())

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._process.resume()
        result = self._executor.submit(function, *arguments).result()
        self._process.suspend()
        return result

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.resume()
        self._executor.shutdown()


def time_row(workload: Workload, processes: dict[str, Process]) -> report.Row:
    """Each contender's median over the turns, in its best way."""
    entered = {name.partition(",")[0] for name in timing.contenders(workload.topic)}
    libraries = [library for library in processes if library in entered]
    samples = collections.defaultdict(list)
    for library in libraries * (CORE_TURNS if workload.core else OTHER_TURNS):
        for entry, seconds in (
            processes[library].run(timing.take_turn, library, workload.id).items()
        ):
            samples[entry].append(seconds)
    for library in libraries:
        processes[library].run(timing.end_workload)
    row: report.Row = {}
    for (contender, _), values in samples.items():
        row[contender] = min(statistics.median(values), row.get(contender, float("inf")))
    return row


def stage_of(workload: Workload) -> str:
    return "drawn" if workload.drawn else workload.topic


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="Times fastdl's kernels.")
    parser.add_argument("pattern", nargs="?", default="core$", help="a regular expression for rows")
    parser.add_argument("--peers", action="store_true", help="time every peer, not only NumPy")
    parser.add_argument("--name", default="latest", help="of the results in bench/results")
    arguments = parser.parse_args()
    # DeepSpeed compiles its kernel with the ninja that is installed beside this Python.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    chosen = [each for each in WORKLOADS.values() if re.search(arguments.pattern, each.description)]
    libraries, rows = ["fastdl", "NumPy", *PEERS * arguments.peers], {}
    # What a process did before decides whether its allocations fault, so each topic starts afresh.
    for _, workloads in itertools.groupby(tqdm(chosen, disable=None), key=stage_of):
        with contextlib.ExitStack() as stack:
            processes = {
                library: stack.enter_context(contextlib.closing(Process())) for library in libraries
            }
            rows |= {each.id: time_row(each, processes) for each in workloads}
    times = {key: row for key, row in rows.items() if row}
    results = {"setting": report.setting(), "times": times}
    report.RESULTS.mkdir(exist_ok=True)
    (report.RESULTS / f"{arguments.name}.json").write_text(json.dumps(results, indent=1))
    print(results["setting"], report.everything(times), sep="\n\n")


main()
