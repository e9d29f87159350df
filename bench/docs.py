"""Writes the results of `make bench-docs` into the docs: the tables, and the chart."""

import json
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from bench import report
from bench.probes import PROBES
from bench.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent


def draw_chart(times: report.Times) -> None:
    groups = report.core_rows(times)
    figure = Figure((9, 0.3 * len(groups) + 1), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(groups.values()):
        mean = report.mean_speedup(rows) or 1
        axes.barh(place, mean - 1, 0.6, left=1, color="#9ec5e8")
        axes.plot([report.speedup(row) for row in rows], [place] * len(rows), ".", color="#1f4e79")
    labels = [f"{name}: {report.mean_speedup(rows):.1f}x" for name, rows in groups.items()]
    axes.set_yticks(range(len(groups)), labels)
    axes.set(
        xscale="log", xlabel="times the fastest peer's speed: each row, and their geometric mean"
    )
    axes.set_xticks(ticks := [1, 2, 3, 5, 10, 20], [f"{tick}x" for tick in ticks])
    axes.tick_params(which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "images" / "speedups.png", dpi=90)


def time_per_row(times: report.Times) -> str:
    rows = []
    for key, workload in WORKLOADS.items():
        if re.search(r"Shuffling: epoch of [\d,]+x(784, batch 128|16, batch 256)$", key):
            rows.append(
                [workload.name, f"{times[key]['fastdl'] / workload.spec['shape'][0] * 1e9:.1f}"]
            )
    return report.table(["at the usual size and at ten times it", "ns a row"], rows)


def main() -> None:
    results, breadth = (
        json.loads((report.RESULTS / f"{n}.json").read_text()) for n in ("docs", "breadth")
    )
    times = results["times"]
    draw_chart(times)
    blocks = {
        "setting": results["setting"],
        "summary": report.summary(times),
        "operations": report.operations(times),
        "time_per_row": time_per_row(times),
        "breadth": report.worst(breadth["times"], 15),
    }
    for name in PROBES:
        command = [sys.executable, "-m", "bench.probes", name]
        blocks[name] = subprocess.check_output(command, cwd=ROOT, text=True).strip()
    marked = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        filled = marked.sub(
            lambda found: f"{found[1]}\n{blocks[found[2]]}\n\n{found[3]}", page.read_text()
        )
        page.write_text(filled)


if __name__ == "__main__":
    main()
