"""Runs each library in a process of its own, since their thread pools disturb each other."""

import argparse
import collections
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report

ROOT = Path(__file__).parent.parent
PEERS = ["fastdl.torch", "PyTorch", "DeepSpeed", "JAX", "Numba", "scikit-learn", "bare loop"]


def time_library(library: str, pattern: str) -> dict[tuple[str, str], float]:
    """The median seconds of each workload and contender, in the contender's best way."""
    print(f"timing {library}", file=sys.stderr, flush=True)
    # DeepSpeed compiles its kernel with the ninja that is installed beside this Python.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"BENCH_LIBRARY": library, "BENCH_PATTERN": pattern, "PATH": path}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        options = ["-q", "-x", "-Wignore", "--benchmark-quiet", f"--benchmark-json={results}"]
        command = [sys.executable, "-m", "pytest", "bench/timing.py", *options]
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(run.stdout + run.stderr)
        entries = json.loads(results.read_text())["benchmarks"] if results.exists() else []
    best: dict[tuple[str, str], float] = {}
    for entry in entries:
        key, seconds = (
            (entry["params"]["workload"], entry["params"]["contender"]),
            entry["stats"]["median"],
        )
        best[key] = min(best.get(key, seconds), seconds)
    return best


def measure(libraries: list[str], patterns: list[str]) -> report.Times:
    """Makes a pass for each pattern, and takes the median where passes share a row."""
    samples = collections.defaultdict(list)
    for pattern, library in itertools.product(patterns, libraries):
        for key, seconds in time_library(library, pattern).items():
            samples[key].append(seconds)
    times: report.Times = collections.defaultdict(dict)
    for (workload, contender), values in samples.items():
        times[workload][contender] = statistics.median(values)
    return times


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="Times fastdl's kernels.")
    parser.add_argument("patterns", nargs="*", help="a regular expression for each pass's rows")
    parser.add_argument("--peers", action="store_true", help="time every peer, not only NumPy")
    parser.add_argument("--name", default="latest", help="of the results in bench/results")
    arguments = parser.parse_args()
    times = measure(["fastdl", "NumPy", *PEERS * arguments.peers], arguments.patterns or ["core"])
    results = {"setting": report.setting(), "times": times}
    report.RESULTS.mkdir(exist_ok=True)
    (report.RESULTS / f"{arguments.name}.json").write_text(json.dumps(results, indent=1))
    print(results["setting"], report.everything(times), sep="\n\n")


main()
