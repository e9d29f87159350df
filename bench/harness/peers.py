"""Times fastdl beside other libraries."""

import contextlib
from pathlib import Path

from bench.harness import environment, results
from bench.harness.contender import library_of
from bench.harness.process import CHECKOUT, Process
from bench.harness.results import Result
from bench.harness.turns import Entry, Processes, Race, with_processes
from bench.harness.workload import Workload
from bench.workloads import contenders_for

TURNS = {"main": 5, "extra": 3, "random": 3}
# After two turns, a peer gets no more if its call is this long and this far behind the fastest
# peer. One turn would not do, since it may have met a stall.
SLOW_SECONDS = 0.5
FAR_BEHIND = 2.5


def time_workloads(workloads: list[Workload], libraries: list[str], path: Path) -> list[Result]:
    """Saves each result in `path` as soon as it is known, in place of any earlier one."""
    with contextlib.closing(Process()) as process:
        setting = process.run(environment.describe)
    found = []
    for workload, processes in with_processes(workloads, dict.fromkeys(libraries, CHECKOUT)):
        found.append(_time_workload(workload, processes, setting))
        results.save(path, found[-1])
    return found


def _time_workload(workload: Workload, processes: Processes, setting: str) -> Result:
    entries = {
        name: Entry(name, processes[library_of(name)])
        for name in contenders_for(workload)
        if library_of(name) in processes
    }
    race = Race(workload, entries)
    names = list(entries)
    for turn in range(1, TURNS[workload.kind] + 1):
        race.take_turns(names)
        result = Result(workload, race.seconds(), race.failures, setting)
        names = list(result.seconds)
        if turn >= 2:
            names = [name for name in names if not _is_out_of_the_race(name, result)]
    race.finish()
    return result


def _is_out_of_the_race(name: str, result: Result) -> bool:
    if library_of(name) not in results.PEERS:
        return False
    best = result.seconds[result.fastest_peer() or name]
    return result.seconds[name] > max(SLOW_SECONDS, FAR_BEHIND * best)
