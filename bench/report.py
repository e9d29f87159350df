"""Turns times into Markdown tables, which read well enough on a terminal too."""

import importlib.metadata
import statistics
from collections.abc import Iterable
from pathlib import Path

import fastdl
from bench.workloads import WORKLOADS, Workload
from fastdl._core import runtime

# Seconds, by workload and then by contender.
Times = dict[str, dict[str, float]]
Row = dict[str, float]

RESULTS = Path(__file__).parent / "results"
PACKAGES = ["numpy", "torch", "deepspeed", "jax", "optax", "numba", "scikit-learn"]
# Shown, but not peers: what a user would write by hand, and the limit.
YARDSTICKS = ("Numba", "bare loop", "NumPy, products")


def setting() -> str:
    import cpuinfo

    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    cpu = cpuinfo.get_cpu_info()
    return (
        f"{cpu.get('brand_raw')} (family {cpu.get('family')}), {runtime.get_isa()}, "
        f"{fastdl.get_num_threads()} threads; {versions}."
    )


def our_time(row: Row) -> float:
    return row.get("fastdl") or row["fastdl.torch"]


def fastest_peer(row: Row) -> float | None:
    times = [t for name, t in row.items() if not name.startswith(("fastdl", *YARDSTICKS))]
    return min(times, default=None)


def speedup(row: Row) -> float | None:
    peer = fastest_peer(row)
    return peer and peer / our_time(row)


def verdict(row: Row) -> str:
    """The goal is twice the fastest peer, or else ahead of all at 85% of the bare loop's speed."""
    if (ratio := speedup(row)) is not None and ratio < 1:
        return "**behind**"
    if ratio is None or "bare loop" not in row:
        return ""
    ours = row["fastdl"]
    met = "2x" if ratio >= 2 else "memory" if row["bare loop"] / ours >= 0.85 else "**missed**"
    return met + (", **behind Numba**" if row.get("Numba", ours) < ours else "")


def microseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 1 if seconds < 1e-4 else 0}f}"


def times_faster(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    cells = [header, *rows]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [
        [
            cell.rjust(w) if k else cell.ljust(w)
            for k, (cell, w) in enumerate(zip(row, widths, strict=True))
        ]
        for row in zip(*columns, strict=True)
    ]
    lines.insert(1, ["-" * (width - 1) + (":" if k else "-") for k, width in enumerate(widths)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_operation(times: Times) -> dict[str, dict[str, tuple[Workload, Row]]]:
    grouped: dict[str, dict[str, tuple[Workload, Row]]] = {}
    for key, workload in WORKLOADS.items():
        if key in times:
            grouped.setdefault(workload.operation, {})[workload.name] = workload, times[key]
    return grouped


def core_rows(times: Times) -> dict[str, list[Row]]:
    """The rows of each operation that has peers, from which its means are taken."""
    found = {
        operation: [row for workload, row in entries.values() if workload.core and speedup(row)]
        for operation, entries in by_operation(times).items()
    }
    return {operation: rows for operation, rows in found.items() if rows}


def mean_speedup(rows: list[Row], peer: str | None = None) -> float | None:
    """The geometric mean, over one peer or over the fastest of each row."""
    if peer is None:
        return statistics.geometric_mean(filter(None, map(speedup, rows)))
    if not all(peer in row for row in rows):
        return None
    return statistics.geometric_mean(row[peer] / our_time(row) for row in rows)


def summary(times: Times) -> str:
    peers = [None, "NumPy", "PyTorch", "JAX", "scikit-learn"]
    return table(
        ["geometric mean speedup over", *(peer or "the fastest peer" for peer in peers)],
        (
            [operation, *(times_faster(mean_speedup(rows, peer)) for peer in peers)]
            for operation, rows in core_rows(times).items()
        ),
    )


def kernel_table(entries: dict[str, tuple[Workload, Row]]) -> str:
    names = list(dict.fromkeys(name for _, row in entries.values() for name in row))
    return table(
        ["µs", *names, "speedup", "goal"],
        (
            [
                name if workload.core else f"*{name}*",
                *(microseconds(row.get(contender)) for contender in names),
                times_faster(speedup(row)),
                verdict(row),
            ]
            for name, (workload, row) in entries.items()
        ),
    )


def loop_table(entries: dict[str, tuple[Workload, Row]]) -> str:
    names = ["matmul", "kernel on one thread", "both on one thread", "both"]
    rows = []
    for name, (_, row) in entries.items():
        product, kernel, _, both = seconds = [row[f"fastdl, {column}"] for column in names]
        rows.append([name, *map(microseconds, seconds), f"{both / (product + kernel):.2f}"])
    return table(["µs", *names, "both / (matmul + kernel)"], rows)


def worst(times: Times, count: int) -> str:
    times = times | {
        f"{key}, by the estimator": row | {"fastdl": row["fastdl, estimator"]}
        for key, row in times.items()
        if "fastdl, estimator" in row
    }
    ratios = sorted((ratio, key) for key, row in times.items() if (ratio := speedup(row)))
    rows = ([key, microseconds(our_time(times[key])), times_faster(r)] for r, key in ratios[:count])
    middle = statistics.median(ratio for ratio, _ in ratios)
    behind = sum(ratio < 1 for ratio, _ in ratios)
    heading = (
        f"Of {len(ratios)} rows, {behind} are behind a peer; the median speedup is {middle:.1f}x."
    )
    return f"{heading}\n\n{table(['the worst rows', 'fastdl, µs', 'speedup'], rows)}"


def operations(times: Times) -> str:
    return "\n\n".join(
        f"### {operation}\n\n{(loop_table if operation == 'Real loop' else kernel_table)(entries)}"
        for operation, entries in by_operation(times).items()
    )


def everything(times: Times) -> str:
    if all(WORKLOADS[key].drawn for key in times):
        return worst(times, 30)
    return operations(times) + (f"\n\n### Summary\n\n{summary(times)}" if core_rows(times) else "")
