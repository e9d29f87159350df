"""Settings of the whole process: threads, the instruction set and the cache of outputs."""

import os
import sys

import numpy as np

from fastdl._core import outputs, runtime
from fastdl._core.cpus import usable_cpus
from fastdl._core.scalars import check_integer


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call uses, its caller included. Above 256 means 256.

    The default is `FASTDL_NUM_THREADS`, or else the CPUs that affinity and the cgroup quota
    allow, at most `OMP_NUM_THREADS`. No result depends on it, but for the rounding of `MLP`'s
    matrix products.
    """
    runtime.set_threads(check_integer(n, "n", 1))


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return runtime.get_threads()


def set_output_cache(max_bytes: int) -> None:
    """Bounds the memory that freed outputs keep for reuse: 256 MiB by default, and 0 for none."""
    outputs.set_limit(check_integer(max_bytes, "max_bytes", 0))


def clear_output_cache() -> None:
    """Returns to the system the memory that freed outputs keep for reuse."""
    outputs.clear()


def show_config() -> None:
    """Prints what a bug report or a benchmark should state."""
    from fastdl import __version__

    held, limit = outputs.usage()
    print(
        f"fastdl {__version__}, NumPy {np.__version__}, Python {sys.version.split()[0]}",
        f"compiler: {runtime.COMPILER}",
        f"instruction set: {runtime.get_isa()} (this CPU: {', '.join(runtime.supported_isas())})",
        f"threads: {get_num_threads()} (usable CPUs: {usable_cpus()})",
        f"output cache: {held / 2**20:.1f} of {limit / 2**20:.0f} MiB",
        sep="\n",
    )


def _default_isa() -> str:
    supported = runtime.supported_isas()
    wanted = os.environ.get("FASTDL_ISA", "").strip().lower() or supported[-1]
    if wanted not in supported:
        raise ValueError(f"FASTDL_ISA is {wanted!r}, but this CPU runs {', '.join(supported)}")
    return wanted


def _default_threads() -> int:
    if own := os.environ.get("FASTDL_NUM_THREADS", "").strip():
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(f"FASTDL_NUM_THREADS must be a positive integer, not {own!r}")
        return int(own)
    # OpenMP allows a list, one count per level of nesting. A bad value is not ours to refuse.
    shared = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limit = int(shared) if shared.isdecimal() else 0
    return min(usable_cpus(), limit or runtime.MAX_THREADS)


runtime.set_isa(_default_isa())
runtime.set_threads(_default_threads())
