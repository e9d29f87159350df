"""Times this checkout of fastdl beside another one, to find what became slower."""

import statistics
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from bench.harness.contender import library_of
from bench.harness.markdown import microseconds, table
from bench.harness.process import CHECKOUT
from bench.harness.turns import Entry, Processes, Race, with_processes
from bench.harness.workload import Workload
from bench.workloads import contenders_for

TURNS = 3
# A row that looks slower by more than this gets more turns, since most such rows are noise.
SUSPECT_RATIO = 1.05
MOST_TURNS = 9
WORST_ROWS = 20


class Comparison(NamedTuple):
    label: str
    baseline_seconds: float
    seconds: float

    @property
    def ratio(self) -> float:
        """Above 1, this checkout is the slower."""
        return self.seconds / self.baseline_seconds


def compare(workloads: list[Workload], baseline: Path) -> tuple[list[Comparison], list[str]]:
    """Prints each ratio as soon as it is known. Returns the comparisons and the failures."""
    comparisons, failures = [], []
    checkouts = {"baseline": baseline, "this checkout": CHECKOUT}
    for workload, processes in with_processes(workloads, checkouts):
        for name in contenders_for(workload):
            if library_of(name) != "fastdl":
                continue
            label = workload.id if name == "fastdl" else f"{workload.id} ({name})"
            race = _race(workload, name, processes)
            failures += [f"{label}, in {side}: {error}" for side, error in race.failures.items()]
            if comparison := _comparison(label, race):
                comparisons.append(comparison)
                tqdm.write(f"{comparison.ratio:6.2f}  {label}")
    return comparisons, failures


def _race(workload: Workload, name: str, processes: Processes) -> Race:
    race = Race(workload, {side: Entry(name, process) for side, process in processes.items()})
    order = list(processes)
    for turn in range(1, MOST_TURNS + 1):
        race.take_turns(order)
        order.reverse()  # Neither side is always the first.
        so_far = _comparison(name, race)
        if so_far is None or (turn >= TURNS and so_far.ratio <= SUSPECT_RATIO):
            break
    race.finish()
    return race


def _comparison(label: str, race: Race) -> Comparison | None:
    seconds = race.seconds()
    if len(seconds) < len(race.entries):
        return None
    return Comparison(label, seconds["baseline"], seconds["this checkout"])


def summary(comparisons: list[Comparison]) -> str:
    if not comparisons:
        return "No row ran in both checkouts."
    worst = sorted(comparisons, key=lambda each: each.ratio, reverse=True)[:WORST_ROWS]
    rows = [
        [label, microseconds(before), microseconds(after), f"{after / before:.2f}"]
        for label, before, after in worst
    ]
    mean = statistics.geometric_mean(each.ratio for each in comparisons)
    slower = sum(each.ratio > SUSPECT_RATIO for each in comparisons)
    return (
        f"{table(['the worst rows', 'baseline, µs', 'this checkout, µs', 'ratio'], rows)}\n\n"
        f"This checkout takes {mean:.3f} times the baseline's time, in geometric mean. "
        f"{slower} of {len(comparisons)} ratios are above {SUSPECT_RATIO}."
    )
