"""Turns results into tables."""

import statistics

from bench.harness.contender import library_of
from bench.harness.markdown import duration, microseconds, table, times_faster
from bench.harness.results import LIBRARIES, PEERS, Result
from bench.harness.workload import SIZES

UNCHECKED = "fastdl, unchecked"
# The goal for a kernel is this speedup, or else a lead at this share of the bare loop's speed.
GOAL_SPEEDUP = 2
GOAL_SHARE_OF_BARE_LOOP = 0.85


def by_operation(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.workload.operation, []).append(result)
    return groups


def _main_rows(results: list[Result]) -> list[Result]:
    return [each for each in results if each.workload.kind == "main" and each.speedup()]


def whole_jobs(results: list[Result]) -> list[Result]:
    return [each for each in _main_rows(results) if each.workload.whole_job]


def kernels_by_size(results: list[Result]) -> dict[str, dict[str, list[Result]]]:
    """The rows of each mean, by operation and then by size."""
    kernels = [each for each in _main_rows(results) if each.workload.size]
    return {
        operation: {size: [each for each in rows if each.workload.size == size] for size in SIZES}
        for operation, rows in by_operation(kernels).items()
    }


def mean_speedup(
    rows: list[Result], ours: str = "fastdl", libraries: list[str] = PEERS
) -> float | None:
    """The geometric mean. There is none if a row is missing, so that all means are comparable."""
    ratios = [ratio for row in rows if (ratio := row.speedup(ours, libraries))]
    return statistics.geometric_mean(ratios) if rows and len(ratios) == len(rows) else None


def _against_fastest_peer(title: str, results: list[Result]) -> str:
    rows = []
    for result in results:
        peer = result.fastest_peer() or ""
        ours, theirs = duration(result.seconds["fastdl"]), duration(result.seconds[peer])
        rows.append([result.workload.id, ours, peer, theirs, times_faster(result.speedup())])
    return table([title, "fastdl", "fastest peer", "its time", "speedup"], rows)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def headline(results: list[Result]) -> str:
    """Whole jobs, and then each kernel's mean speedup at each size."""
    kernels = [
        [operation, *(times_faster(mean_speedup(rows)) for rows in sizes.values())]
        for operation, sizes in kernels_by_size(results).items()
    ]
    return _paragraphs(
        _against_fastest_peer("whole job", whole_jobs(results)),
        table(["kernel: mean speedup over the fastest peer", *SIZES], kernels),
    )


def summary(results: list[Result]) -> str:
    """Like the headline, with a column for each peer."""

    def speedups(rows: list[Result]) -> list[str]:
        means = [mean_speedup(rows), mean_speedup(rows, ours=UNCHECKED)]
        means += [mean_speedup(rows, libraries=[peer]) for peer in PEERS]
        return [times_faster(mean) for mean in means]

    columns = ["fastest peer", "fastest peer, with fastdl unchecked", *PEERS]
    jobs = [[job.workload.id, *speedups([job])] for job in whole_jobs(results)]
    kernels = [
        [f"{operation}, {size}", str(len(rows)), *speedups(rows)]
        for operation, sizes in kernels_by_size(results).items()
        for size, rows in sizes.items()
        if rows
    ]
    return _paragraphs(
        table(["whole job: speedup over", *columns], jobs),
        table(["kernel: mean speedup over", "rows", *columns], kernels),
    )


def goal(result: Result) -> str:
    """Whether the row meets the goal for kernels, and how."""
    speedup, seconds = result.speedup(), result.seconds
    if speedup is not None and speedup < 1:
        return "**behind**"
    if speedup is None or "bare loop" not in seconds:
        return ""
    if speedup >= GOAL_SPEEDUP:
        return f"{GOAL_SPEEDUP}x"
    share = seconds["bare loop"] / seconds["fastdl"]
    return "memory" if share >= GOAL_SHARE_OF_BARE_LOOP else "**missed**"


def _operation_table(results: list[Result]) -> str:
    names = dict.fromkeys(name for each in results for name in (*each.seconds, *each.failures))
    columns = sorted(names, key=lambda name: LIBRARIES.index(library_of(name)))
    rows = []
    for result in results:
        workload = result.workload
        label = f"*{workload.name}*" if workload.kind == "extra" else workload.name
        times = [
            "failed" if name in result.failures else microseconds(result.seconds.get(name))
            for name in columns
        ]
        size = workload.size or ""
        rows.append([label, size, *times, times_faster(result.speedup()), goal(result)])
    return table(["µs", "size", *columns, "speedup", "goal"], rows)


def operations(results: list[Result]) -> str:
    """A table of times for each operation, with whole jobs first."""
    jobs_first = sorted(results, key=lambda result: not result.workload.whole_job)
    return "\n\n".join(
        f"### {operation}\n\n{_operation_table(rows)}"
        for operation, rows in by_operation(jobs_first).items()
    )


def _slowest_first(results: list[Result]) -> list[Result]:
    compared = [result for result in results if result.speedup()]
    return sorted(compared, key=lambda result: result.speedup() or 0)


def losses(results: list[Result]) -> str:
    """Every row on which a peer is faster."""
    compared = _slowest_first(results)
    behind = [result for result in compared if goal(result) == "**behind**"]
    missed = sum(goal(result) == "**missed**" for result in compared)
    return _paragraphs(
        f"Of {len(compared)} rows, fastdl is behind a peer on {len(behind)}. "
        f"On {missed} more it leads, but misses the goal.",
        _against_fastest_peer("rows where a peer is faster", behind),
    )


def worst(results: list[Result], count: int) -> str:
    compared = _slowest_first(results)
    if not compared:
        return ""
    speedups = [result.speedup() or 0 for result in compared]
    return _paragraphs(
        f"Of {len(compared)} rows, fastdl is behind a peer on {sum(s < 1 for s in speedups)}. "
        f"The median speedup is {statistics.median(speedups):.1f}x.",
        _against_fastest_peer("the worst rows", compared[:count]),
    )


def setting(results: list[Result]) -> str:
    """One paragraph, unless some rows were timed in another setting."""
    return _paragraphs(*dict.fromkeys(result.setting for result in results))


def failures(results: list[Result]) -> list[str]:
    return [
        f"{name} failed on {result.workload.id}: {error}"
        for result in results
        for name, error in result.failures.items()
    ]


def everything(results: list[Result]) -> str:
    random = [result for result in results if result.workload.kind == "random"]
    return _paragraphs(setting(results), operations(results), worst(random, 15), headline(results))
