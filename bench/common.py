"""What the contenders of all topics share."""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import Shape, Workload

# A contender yields one call for each way that it can do a workload; its best counts.
Calls = Iterator[Callable[[], object]]
Contender = Callable[[Workload], Calls]


def noise(shape: Shape, workload: Workload) -> Any:
    """Random values, `offset` elements into their memory. Huge arrays repeat a smaller draw."""
    size, offset = int(np.prod(shape)), workload.spec.get("offset", 0)
    dtype = np.dtype(workload.spec.get("dtype", "float32"))
    rng, drawn = np.random.default_rng(size), min(size + offset, 1_000_003)
    values = rng.standard_normal(drawn) if dtype.kind == "f" else rng.integers(0, 256, drawn)
    return np.resize(values.astype(dtype), size + offset)[offset:].reshape(shape)


def aligned_words(count: int) -> Any:
    memory = np.ones(count + 16, np.uint32)
    return memory[-memory.ctypes.data % 64 // 4 :][:count]


def jax_module() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)  # Arrays keep their own dtype either way.
    return jax


@functools.cache
def _bare_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("bare.c"), f"{folder}/bare.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def bare_calls(name: str, *arguments: Any) -> Calls:
    """Calls of a loop in bare.c, on one thread and on all. Arguments are arrays or integers."""
    from fastdl import get_num_threads

    words = [
        ctypes.c_size_t(each.ctypes.data if isinstance(each, np.ndarray) else each)
        for each in arguments
    ]
    for threads in sorted({1, get_num_threads()}):
        call = functools.partial(getattr(_bare_library(), name), threads, *words)
        vars(call)["arrays"] = arguments  # Addresses alone would not keep them alive.
        yield call
