"""Each kernel beside plain NumPy and `fastdl.reference`, on pytest-benchmark: `make bench`."""

import pytest

from bench.workloads import contenders_for


def test_kernel(benchmark, medians, workload, name):
    function = next(contenders_for(workload)[name](workload), None)
    if function is None:
        pytest.skip(f"{name} does not run this row")
    function()  # Faults its memory in.
    benchmark.group = workload.id
    benchmark(function)
    if benchmark.enabled:
        medians.setdefault(workload.id, {})[name] = benchmark.stats["median"]
