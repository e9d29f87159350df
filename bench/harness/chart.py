"""The chart of speedups: whole jobs above, and kernels by size below."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness import report
from bench.harness.results import Result
from bench.harness.workload import SIZES

JOB_COLOR = "#e08a3c"
SIZE_COLORS = dict(zip(SIZES, ["#b9d6ee", "#5b9bd5", "#1f4e79"], strict=True))
TICKS = [0.5, 1, 2, 3, 5, 10, 20]


def _draw_bar(axes: Any, place: float, height: float, speedup: float | None, color: str) -> None:
    if speedup is None:
        return
    axes.barh(place, speedup - 1, height, left=1, color=color)
    axes.text(max(speedup, 1) * 1.02, place, f"{speedup:.2f}x", va="center", fontsize=8)


def _label(axes: Any, title: str, labels: list[str]) -> None:
    axes.set_title(title, loc="left")
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: list[Result], path: Path) -> None:
    jobs = report.whole_jobs(results)
    kernels = report.kernels_by_size(results)
    heights = [0.25 * len(jobs) + 0.5, 0.45 * len(kernels) + 0.5]
    figure = Figure((10, sum(heights) + 0.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=heights)

    for place, job in enumerate(jobs):
        _draw_bar(above, place, 0.7, job.speedup(), JOB_COLOR)
    _label(above, "Whole jobs", [job.workload.id for job in jobs])

    for place, sizes in enumerate(kernels.values()):
        for shift, (size, rows) in zip((-0.28, 0, 0.28), sizes.items(), strict=True):
            _draw_bar(below, place + shift, 0.26, report.mean_speedup(rows), SIZE_COLORS[size])
    _label(below, "Kernels, in geometric mean", list(kernels))
    legend = [Patch(color=color, label=size) for size, color in SIZE_COLORS.items()]
    figure.legend(handles=legend, loc="outside lower right", ncols=len(legend), frameon=False)

    below.set(xscale="log", xlabel="speedup of fastdl at its defaults over the fastest peer")
    below.margins(x=0.08)
    limits = below.get_xlim()
    below.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    below.set_xlim(limits)
    below.tick_params(which="minor", labelbottom=False)
    figure.savefig(path, dpi=90)
