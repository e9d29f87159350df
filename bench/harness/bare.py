"""Builds and calls the loops of bare.c, which show how fast the machine allows a kernel to be."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fastdl
from bench.harness.contender import Calls


def aligned_words(count: int) -> Any:
    """An array of 4-byte words that starts on a cache line."""
    memory = np.ones(count + 16, np.uint32)
    first = -memory.ctypes.data % 64 // 4
    return memory[first : first + count]


@functools.cache
def _library() -> ctypes.CDLL:
    source = Path(__file__).with_name("bare.c")
    flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/bare.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def bare_calls(name: str, *arguments: Any) -> Calls:
    """Calls of a loop in bare.c, on one thread and on all. Arguments are arrays or integers."""
    words = [
        ctypes.c_size_t(each.ctypes.data if isinstance(each, np.ndarray) else each)
        for each in arguments
    ]
    for threads in sorted({1, fastdl.get_num_threads()}):
        call = functools.partial(getattr(_library(), name), threads, *words)
        vars(call)["arrays"] = arguments  # Addresses alone would not keep them alive.
        yield call
