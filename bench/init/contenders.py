"""Drawing a new matrix of weights, from a normal or a uniform distribution."""

import functools

import numpy as np

import fastdl
from bench.harness.contender import Calls, Contenders
from bench.harness.workload import Workload


def ours(workload: Workload, name: str, **options: str) -> Calls:
    shape, dtype = workload.spec["shape"], np.dtype(workload.spec["dtype"])
    rng = np.random.default_rng(0)
    initializer = getattr(fastdl.init, name)
    yield functools.partial(initializer, shape, layout="in_out", rng=rng, dtype=dtype, **options)


def plain_numpy(workload: Workload, uniform: bool) -> Calls:
    shape, dtype = workload.spec["shape"], np.dtype(workload.spec["dtype"])
    rng = np.random.default_rng(0)
    if uniform:
        yield lambda: (rng.random(shape, dtype) - 0.5) * 0.1
    else:
        yield lambda: rng.standard_normal(shape, dtype) * 0.1


def pytorch(workload: Workload, name: str) -> Calls:
    import torch

    shape, dtype = workload.spec["shape"], getattr(torch, workload.spec["dtype"])
    initializer = getattr(torch.nn.init, name)
    yield lambda: initializer(torch.empty(shape, dtype=dtype))


CONTENDERS: Contenders = {
    "init.he": {
        "fastdl": functools.partial(ours, name="he"),
        "NumPy": functools.partial(plain_numpy, uniform=False),
        "PyTorch": functools.partial(pytorch, name="kaiming_normal_"),
    },
    "init.glorot, uniform": {
        "fastdl": functools.partial(ours, name="glorot", distribution="uniform"),
        "NumPy": functools.partial(plain_numpy, uniform=True),
        "PyTorch": functools.partial(pytorch, name="xavier_uniform_"),
    },
}
