"""Runs programs beside the OpenMP runtimes that this machine has."""

import os
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

import fastdl
from tests.checks import ROOT, run_python

CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs Linux and two CPUs")

# The settings that make every OpenMP runtime pin the main thread.
PINNING = [
    pytest.param({"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}, id="OMP_PROC_BIND"),
    pytest.param({"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in CPUS[::-1])}, id="OMP_PLACES"),
    pytest.param({"GOMP_CPU_AFFINITY": " ".join(map(str, CPUS))}, id="GOMP_CPU_AFFINITY"),
]


def find_runtime(name):
    """The file name of "gomp" (GNU), "omp" (LLVM) or "iomp5" (Intel). Skips the test without it."""
    return find_library(name) or pytest.skip(f"lib{name} is not installed")


def run_with_probes(code, **environment):
    """Runs code in a new interpreter that can import `tests.threads.probes`."""
    path = os.pathsep.join([str(Path(fastdl.__file__).parent.parent), str(ROOT)])
    return run_python(code, PYTHONPATH=path, **environment)
