"""Assertions and probes that several topics use."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import numpy as np

import fastdl

ROOT = Path(__file__).parent.parent


def assert_same_bits(actual, expected):
    """Compares nested containers exactly, down to the sign of a zero. NaN equals NaN."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_bits(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
        if expected.dtype.kind == "f":
            assert (np.isnan(expected) | (np.signbit(actual) == np.signbit(expected))).all()
    else:
        assert type(actual) is type(expected)
        assert actual == expected or (actual != actual and expected != expected)


def exact_norm(values):
    """A BLAS's dot product is not accurate enough to judge the last digits."""
    return float(np.sqrt(np.sum(np.ravel(values).astype(np.longdouble) ** 2)))


def peak_allocation(function):
    """The most bytes that Python and NumPy held during the call, beyond what they held before."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_python(code, *, check=True, **environment):
    """Runs code in a new interpreter that imports this fastdl, with no thread settings of ours."""
    thread_settings = ("FASTDL_", "OMP_", "KMP_")
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(thread_settings)}
    inherited["PYTHONPATH"] = str(Path(fastdl.__file__).parent.parent)
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=inherited | environment,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stderr
    return result
