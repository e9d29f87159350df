"""Settings of the whole process: threads, the instruction set and the cache of outputs."""

import os
import sys

import numpy as np

from fastdl._core import outputs, runtime
from fastdl._core.cpus import parse_count, usable_cpus
from fastdl._core.scalars import check_integer
from fastdl._core.version import __version__


def set_num_threads(n: int) -> None:
    """Sets the most threads that one call uses, counting the calling thread.

    The default is the environment variable `FASTDL_NUM_THREADS`. Without it, the default is the
    number of CPUs that the process may use, or `OMP_NUM_THREADS` if that is lower. The number of
    threads changes no result.

    Args:
        n: The number of threads, at least 1. A number above 256 is taken as 256.
    """
    runtime.set_threads(check_integer(n, "n", 1))


def get_num_threads() -> int:
    """Returns the most threads that one call uses, counting the calling thread."""
    return runtime.get_threads()


def set_output_cache(max_bytes: int) -> None:
    """Limits the memory that fastdl keeps from freed result arrays, to reuse for new ones.

    Args:
        max_bytes: The limit, which starts at 256 MiB. A limit of 0 turns the cache off.
    """
    outputs.set_limit(check_integer(max_bytes, "max_bytes", 0))


def clear_output_cache() -> None:
    """Releases the memory that fastdl has kept from freed result arrays."""
    outputs.clear()


def show_config() -> None:
    """Prints the versions, instruction set, threads and cache size, as for a bug report."""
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
    if text := os.environ.get("FASTDL_NUM_THREADS", "").strip():
        count = parse_count(text)
        if count is None:
            raise ValueError(f"FASTDL_NUM_THREADS must be a positive integer, not {text!r}")
        return count
    # OpenMP allows a list, with one count per level of nesting. The variable belongs to other
    # libraries too, so a value that we cannot read is ignored.
    openmp_count = parse_count(os.environ.get("OMP_NUM_THREADS", "").split(",")[0])
    return min(usable_cpus(), openmp_count or runtime.MAX_THREADS)


runtime.set_isa(_default_isa())
runtime.set_threads(_default_threads())
