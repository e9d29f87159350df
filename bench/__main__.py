"""Runs each library in a process of its own, since their thread pools disturb each other."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import report

ROOT = Path(__file__).parent.parent
LATEST = ROOT / "bench" / "results" / "latest.json"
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


def measure(libraries: list[str], pattern: str, passes: int) -> report.Times:
    samples = collections.defaultdict(list)
    for library in libraries * passes:
        for key, seconds in time_library(library, pattern).items():
            samples[key].append(seconds)
    times: report.Times = collections.defaultdict(dict)
    for (workload, contender), values in samples.items():
        times[workload][contender] = statistics.median(values)
    return times


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="Times fastdl's kernels.")
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for rows")
    parser.add_argument("--peers", action="store_true", help="time every peer, not only NumPy")
    parser.add_argument("--passes", type=int, default=1, help="repeat, and take the medians")
    parser.add_argument("--docs", action="store_true", help="write the last results into the docs")
    arguments = parser.parse_args()
    if arguments.docs:
        from bench import docs

        docs.write(json.loads(LATEST.read_text()))
        return
    libraries = ["fastdl", "NumPy", *PEERS * arguments.peers]
    times = measure(libraries, arguments.pattern, arguments.passes)
    LATEST.parent.mkdir(exist_ok=True)
    results = {"setting": report.setting(arguments.passes), "times": times}
    LATEST.write_text(json.dumps(results, indent=1))
    print(results["setting"], report.everything(times), sep="\n\n")


main()
