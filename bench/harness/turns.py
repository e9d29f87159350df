"""Has contenders take turns at a workload, so that all meet the same state of the machine."""

import collections
import contextlib
import itertools
import statistics
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from bench.harness import worker
from bench.harness.process import Process
from bench.harness.workload import Workload

Processes = dict[str, Process]


class Entry(NamedTuple):
    """A contender, by its name in `CONTENDERS`, and the process to run it in."""

    name: str
    process: Process


class Race:
    """The turns at one workload. `entries`, `seconds` and `failures` have the same labels."""

    def __init__(self, workload: Workload, entries: dict[str, Entry]) -> None:
        self.workload = workload
        self.entries = entries
        self.failures: dict[str, str] = {}
        self._turns: dict[str, list[list[float]]] = collections.defaultdict(list)

    def take_turns(self, labels: list[str]) -> None:
        """Gives one turn to each. A contender that fails is reported, and the others go on."""
        for label in labels:
            if label in self.failures:
                continue
            name, process = self.entries[label]
            try:
                self._turns[label].append(process.run(worker.take_turn, self.workload.id, name))
            except Exception as error:
                self._turns.pop(label, None)
                self.failures[label] = f"{type(error).__name__}: {error}".splitlines()[0]
                details = traceback.format_exc()
                tqdm.write(f"{label} failed on {self.workload.id}\n{details}", sys.stderr)

    def seconds(self) -> dict[str, float]:
        """Each contender's median over its turns, in its fastest way."""
        return {
            label: min(statistics.median(way) for way in zip(*turns, strict=True))
            for label, turns in self._turns.items()
            if turns[0]
        }

    def finish(self) -> None:
        for process in {entry.process for entry in self.entries.values()}:
            process.run(worker.end_workload)


def with_processes(
    workloads: list[Workload], checkouts: dict[str, Path]
) -> Iterator[tuple[Workload, Processes]]:
    """Yields each workload, with a process for each key of `checkouts`, and shows progress.

    Each topic gets new processes, so that its times do not depend on the topics before it.
    """
    progress = tqdm(total=len(workloads), disable=None)
    for topic, of_topic in itertools.groupby(workloads, key=lambda workload: workload.topic):
        progress.set_description(topic)
        with contextlib.ExitStack() as stack:
            processes = {
                key: stack.enter_context(contextlib.closing(Process(checkout)))
                for key, checkout in checkouts.items()
            }
            for workload in of_topic:
                yield workload, processes
                progress.update()
    progress.close()
