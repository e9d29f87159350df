"""BatchNorm's accuracy, and the memory that it needs."""

import contextlib
import resource
from typing import Any

import numpy as np

import fastdl
from bench.harness.markdown import table
from bench.harness.process import Process
from bench.harness.workload import Shape, shape_label


def _our_results(module: Any, x: Any, dy: Any) -> list[Any]:
    y, saved = module.batchnorm_forward(x)
    dx, dgamma, _ = module.batchnorm_backward(dy, saved)
    return [y, dx, dgamma]


def _pytorch_results(x: Any, dy: Any) -> list[Any]:
    import torch

    leaf = torch.tensor(x, requires_grad=True)
    gamma = torch.ones(x.shape[1], requires_grad=True)
    beta = torch.zeros(x.shape[1])
    y = torch.nn.functional.batch_norm(leaf, None, None, gamma, beta, training=True)
    dx, dgamma = torch.autograd.grad(y, [leaf, gamma], torch.from_numpy(dy))
    return [each.detach().numpy() for each in (y, dx, dgamma)]


def accuracy() -> str:
    """The largest float32 errors against float64. That of dgamma is relative to its largest."""
    rng = np.random.default_rng(0)
    rows = []
    for name, shape, mean in [
        ("ordinary, 4096x64", (4096, 64), 0),
        ("ordinary, 32x16x28x28", (32, 16, 28, 28), 0),
        ("mean 10⁴ and deviation 1, 4096x64", (4096, 64), 1e4),
        ("10⁷ rows of 4", (10**7, 4), 1),
    ]:
        x = rng.normal(mean, 1, shape).astype(np.float32)
        dy = rng.normal(size=shape).astype(np.float32)
        exact = _our_results(fastdl.reference, x.astype(np.float64), dy)
        compared = [_our_results(fastdl, x, dy), _pytorch_results(x, dy)]
        row = [name]
        for part, scale in enumerate([1, 1, abs(exact[2]).max()]):
            row += [f"{abs(each[part] - exact[part]).max() / scale:.1e}" for each in compared]
        rows.append(row)
    parts = ("y", "dx", "d\N{GREEK SMALL LETTER GAMMA}")
    columns = [f"{part}, {library}" for part in parts for library in ("fastdl", "PyTorch")]
    return table(["data", *columns], rows)


def _extra_memory(shape: Shape) -> float:
    """How much both passes add to the peak memory of the process, as a share of x's size."""
    x, y, dx = (np.full(shape, value, np.float32) for value in (1, 2, 3))
    kib_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    _, saved = fastdl.batchnorm_forward(x, relu=True, out=y)
    fastdl.batchnorm_backward(y, saved, out=dx)
    kib_after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (kib_after - kib_before) * 1024 / x.nbytes


def memory() -> str:
    rows = []
    for shape in [(32768, 1024), (10**7, 3), (64, 256, 56, 56), (2048, 512, 7, 7), (256, 200_000)]:
        with contextlib.closing(Process()) as process:  # A process's peak never falls.
            rows.append([shape_label(shape), f"{process.run(_extra_memory, shape):.2%}"])
    return table(["BatchNorm, both passes", "memory beyond x, y and dx, as a share of x"], rows)
