"""Shuffling is a permutation, or an epoch: drawing an order, and copying out every batch."""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import fastdl
from bench.harness.bare import bare_calls
from bench.harness.contender import Calls, Contenders, input_array, input_tensor
from bench.harness.workload import Workload

# The reference shuffles in a Python loop, which would take most of a run on longer orders.
MOST_REFERENCE_ROWS = 2_000_000


def data(workload: Workload) -> tuple[Any, int, int]:
    """Returns X, the batch size and the axis of the rows."""
    return input_array(workload), workload.spec["batch"], workload.spec.get("axis", 0)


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


def reference(workload: Workload) -> Calls:
    permutation = functools.partial(fastdl.reference.permutation, seed=0)
    if n := workload.spec.get("n"):
        if n <= MOST_REFERENCE_ROWS:
            yield lambda: permutation(n)
        return
    X, batch, axis = data(workload)
    if X.shape[axis] <= MOST_REFERENCE_ROWS:
        take = functools.partial(fastdl.reference.take, X, axis=axis)
        yield lambda: by_hand(permutation, take, X.shape[axis], batch)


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

    if workload.kind == "main" and "shape" in workload.spec:
        X, batch, _ = data(workload)
        loader = DataLoader(TensorDataset(torch.from_numpy(X)), batch, shuffle=True)
        yield lambda: consume(loader)


def scikit_learn(workload: Workload) -> Calls:
    from sklearn.utils import shuffle

    if workload.kind == "main" and "shape" in workload.spec:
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


def matrix_and_order(workload: Workload) -> tuple[Any, Any]:
    X = input_array(workload)
    return X, np.random.default_rng(0).permutation(len(X))


def our_take(workload: Workload) -> Calls:
    X, order = matrix_and_order(workload)
    yield lambda: fastdl.take(X, order)


def numpy_take(workload: Workload) -> Calls:
    X, order = matrix_and_order(workload)
    yield lambda: X.take(order, 0)


def pytorch_take(workload: Workload) -> Calls:
    import torch

    X = input_tensor(workload)
    order = torch.randperm(len(X))
    yield lambda: X.index_select(0, order)


def our_shuffle(workload: Workload) -> Calls:
    X, y = matrix_and_order(workload)
    yield lambda: fastdl.shuffle(X, y, seed=0)


def numpy_shuffle(workload: Workload) -> Calls:
    X, y = matrix_and_order(workload)
    rng = np.random.default_rng(0)

    def shuffle() -> Any:
        order = rng.permutation(len(X))
        return X.take(order, 0), y.take(order)

    yield shuffle


def scikit_learn_shuffle(workload: Workload) -> Calls:
    from sklearn.utils import shuffle

    X, y = matrix_and_order(workload)
    yield lambda: shuffle(X, y)


CONTENDERS: Contenders = {
    "Shuffling": {
        "fastdl": ours,
        "reference": reference,
        "NumPy": plain_numpy,
        "PyTorch": pytorch,
        "PyTorch, DataLoader": data_loader,
        "scikit-learn": scikit_learn,
        "bare loop": bare,
    },
    "take": {"fastdl": our_take, "NumPy": numpy_take, "PyTorch": pytorch_take},
    "shuffle": {
        "fastdl": our_shuffle,
        "NumPy": numpy_shuffle,
        "scikit-learn": scikit_learn_shuffle,
    },
}
