"""Writing one array to a file, and reading it back."""

import functools
import tempfile
from pathlib import Path

import numpy as np

import fastdl
from bench.harness.contender import Calls, Contenders, input_array, input_tensor
from bench.harness.workload import Workload


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory()


def ours(workload: Workload) -> Calls:
    x = input_array(workload)
    path = Path(_folder().name, "x.npz")
    yield lambda: (fastdl.save(path, {"x": x}), fastdl.load(path))


def plain_numpy(workload: Workload) -> Calls:
    x = input_array(workload)
    path = Path(_folder().name, "x.npz")
    yield lambda: (np.savez(path, x=x), np.load(path)["x"])


def pytorch(workload: Workload) -> Calls:
    import torch

    x = input_tensor(workload)
    path = Path(_folder().name, "x.pt")
    yield lambda: (torch.save({"x": x}, path), torch.load(path))


CONTENDERS: Contenders = {
    "save and load": {"fastdl": ours, "NumPy": plain_numpy, "PyTorch": pytorch},
}
