"""Both harnesses run on a tiny row, and reports are right for made-up times. No time is judged."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.checks import ROOT

pytest.importorskip("pytest_benchmark")
pytest.importorskip("psutil")

from bench import docs
from bench.harness import chart, report, results, turns
from bench.harness.process import Process
from bench.probes import PROBES
from bench.workloads import WORKLOADS, contenders_for

ROW = "Adam: 1,000 values"
PATTERN = f" {ROW} "


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def made_up(row, seconds):
    return results.Result(WORKLOADS[row], seconds, failures={}, setting="A machine.")


def test_pytest_benchmark_times_a_kernel_beside_numpy_and_the_reference(tmp_path):
    saved = tmp_path / "run.json"
    output = python(
        *("-m", "bench.harness.environment", "-m", "pytest", "bench/test_kernels.py"),
        *("--rows", PATTERN, "--benchmark-max-time=0.01", f"--benchmark-json={saved}"),
    )
    names = [each["name"] for each in json.loads(saved.read_text())["benchmarks"]]
    assert names == [f"test_kernel[{ROW}-{name}]" for name in ("fastdl", "NumPy", "reference")]
    assert re.search(rf"\| {ROW} \|.*\dx \|.*\dx \|", output)


def test_a_run_replaces_its_own_rows_and_keeps_the_others(tmp_path):
    path = tmp_path / "results.json"
    other = made_up("Adam: GPT-2 small", {"fastdl": 1.0})
    results.save(path, other)
    results.save(path, made_up(ROW, {"JAX": 1.0}))
    python("-m", "bench", PATTERN, "--library", "NumPy", "--results", path)
    timed, kept = results.load(path)
    assert list(timed.seconds) == ["fastdl", "fastdl, unchecked", "NumPy"]
    assert kept == other


def test_a_checkout_can_be_compared_with_a_baseline():
    output = python("-m", "bench", "--baseline", ROOT, PATTERN)
    assert re.search(r"geometric mean\. \d of 2 ratios", output)


def test_a_baseline_is_imported_from_its_own_checkout(tmp_path):
    (tmp_path / "fastdl").mkdir()
    (tmp_path / "fastdl" / "__init__.py").write_text("raise ImportError('the other checkout')")
    command = [sys.executable, "-m", "bench", "--baseline", tmp_path, PATTERN]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0
    assert "the other checkout" in done.stderr


def test_a_crash_is_reported_and_the_other_contenders_go_on(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # `Process` sets variables.

    class CrashesOnce(Process):
        crashed = False

        def run(self, function, *arguments):
            if not self.crashed:
                self.crashed = True
                return super().run(os._exit, 1)
            return super().run(function, *arguments)

    process = CrashesOnce()
    entries = {name: turns.Entry(name, process) for name in ("NumPy", "fastdl")}
    race = turns.Race(WORKLOADS[ROW], entries)
    try:
        race.take_turns(list(entries))
    finally:
        process.close()
    assert list(race.failures) == ["NumPy"]
    assert list(race.seconds()) == ["fastdl"]


def test_means_compare_the_defaults_with_each_rows_fastest_peer():
    rows = [
        made_up("Adam: ResNet-50", {"fastdl": 2, "fastdl, unchecked": 1, "JAX": 4, "PyTorch": 9}),
        made_up("Adam: GPT-2 small", {"fastdl": 1, "JAX": 9, "PyTorch": 8, "bare loop": 0.5}),
        made_up("Adam: 2^23 values, float64", {"fastdl": 1, "JAX": 100}),
        made_up(ROW, {"fastdl": 1, "NumPy": 10}),
    ]
    sizes = report.kernels_by_size(rows)["Adam"]
    means = {size: report.mean_speedup(of_size) for size, of_size in sizes.items()}
    assert means == pytest.approx({"small": 10, "cache-sized": None, "beyond the cache": 4})


def test_every_generated_block_of_the_benchmarks_page_can_be_written(tmp_path):
    found = [
        made_up(key, dict.fromkeys(contenders_for(each).keys() - {"reference"}, 2) | {"fastdl": 1})
        for key, each in WORKLOADS.items()
    ]
    blocks = docs.tables(found)
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert {name for _, name, _ in docs.GENERATED.findall(page)} <= {*blocks, *PROBES}
    assert blocks["summary"] in docs.fill(page, blocks)
    chart.draw(found, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 0
