"""Chooses the rows for test_kernels.py, and prints the speedups at the end."""

import pytest

from bench.harness.markdown import microseconds, table, times_faster
from bench.workloads import contenders_for, matching

CONTENDERS = ["fastdl", "NumPy", "reference"]
# The median seconds, by workload and then by contender.
Medians = dict[str, dict[str, float]]
_MEDIANS = pytest.StashKey[Medians]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rows", default="main$", help="a regular expression for the rows to time")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    pattern = metafunc.config.getoption("rows")
    kernels = [each for each in matching(pattern) if "reference" in contenders_for(each)]
    if not kernels:
        raise pytest.UsageError(f"no kernel with a reference matches {pattern!r}")
    metafunc.parametrize("workload", kernels, ids=lambda workload: workload.id)
    metafunc.parametrize("name", CONTENDERS)


@pytest.fixture
def medians(pytestconfig: pytest.Config) -> Medians:
    return pytestconfig.stash.setdefault(_MEDIANS, {})


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    others = CONTENDERS[1:]
    rows = []
    for workload_id, seconds in config.stash.get(_MEDIANS, {}).items():
        if ours := seconds.get("fastdl"):
            speedups = [seconds[name] / ours if name in seconds else None for name in others]
            rows.append([workload_id, microseconds(ours), *map(times_faster, speedups)])
    if rows:
        header = ["median", "fastdl, µs", *(f"speedup over {name}" for name in others)]
        terminalreporter.section("speedups")
        terminalreporter.write_line(table(header, rows))
