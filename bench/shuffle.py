"""A permutation, or an epoch: drawing the order and gathering every batch into a new array."""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fastdl
from bench.common import Calls, Contender, bare_calls, noise
from bench.workloads import Workload


def data(workload: Workload) -> tuple[Any, int, int]:
    spec = workload.spec
    return noise(spec["shape"], workload), spec["batch"], spec.get("axis", 0)


def consume(batches: Iterable[object]) -> None:
    """Holds each batch until the next is made, as a training loop does."""
    collections.deque(batches, maxlen=1)


def by_hand(permutation: Callable[[int], Any], take: Any, rows: int, batch: int) -> None:
    order = permutation(rows)
    consume(take(order[first : first + batch]) for first in range(0, rows, batch))


def ours(workload: Workload) -> Calls:
    if n := workload.spec.get("n"):
        yield lambda: fastdl.permutation(n, 0)
        return
    X, batch, axis = data(workload)
    batches = fastdl.Batches(X, batch_size=batch, axis=axis, seed=0)
    yield lambda: consume(batches)


def plain_numpy(workload: Workload) -> Calls:
    permutation = np.random.default_rng(0).permutation
    if n := workload.spec.get("n"):
        yield lambda: permutation(n)
        return
    X, batch, axis = data(workload)
    yield lambda: by_hand(permutation, lambda rows: X.take(rows, axis), X.shape[axis], batch)


def pytorch(workload: Workload) -> Calls:
    import torch

    if n := workload.spec.get("n"):
        yield lambda: torch.randperm(n)
        return
    array, batch, axis = data(workload)
    X = torch.from_numpy(array)
    yield lambda: by_hand(torch.randperm, lambda i: X.index_select(axis, i), X.shape[axis], batch)


def data_loader(workload: Workload) -> Calls:
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    if workload.core and "shape" in workload.spec:
        X, batch, _ = data(workload)
        loader = DataLoader(TensorDataset(torch.from_numpy(X)), batch, shuffle=True)
        yield lambda: consume(loader)


def scikit_learn(workload: Workload) -> Calls:
    from sklearn.utils import shuffle

    if workload.core and "shape" in workload.spec:
        X, batch, _ = data(workload)

        def epoch() -> None:
            shuffled = shuffle(X)
            consume(shuffled[first : first + batch] for first in range(0, len(X), batch))

        yield epoch


def bare(workload: Workload) -> Calls:
    rng = np.random.default_rng(0)
    if n := workload.spec.get("n"):
        partners = rng.integers(np.arange(1, n + 1), dtype=np.uint32)
        yield from bare_calls("swap", np.arange(n), partners, n)
        return
    X, batch, axis = data(workload)
    planes, rows = math.prod(X.shape[:axis]), X.shape[axis]
    width = X.nbytes // planes // rows
    out = np.ones(planes * batch * width, np.uint8)
    yield from bare_calls("gather", out, X, rng.permutation(rows), planes, rows, width, batch)


CONTENDERS: dict[str, Contender] = {
    "fastdl": ours,
    "NumPy": plain_numpy,
    "PyTorch": pytorch,
    "PyTorch, DataLoader": data_loader,
    "scikit-learn": scikit_learn,
    "bare loop": bare,
}
