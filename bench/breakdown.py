"""Where an epoch of `MLP.fit` spends its time."""

import collections
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from bench import training
from bench.report import table
from bench.workloads import WORKLOADS, Workload
from fastdl import Adam
from fastdl.data import _gather as gather
from fastdl.dense import _activations as dense
from fastdl.dense import _product as product
from fastdl.mlp import tape
from fastdl.norm import _batchnorm as batchnorm
from fastdl.norm import _running as running

EPOCHS = 3
PARTS = ["products", "optimizer", "BatchNorm", "activations and loss", "gathering"]


def shares(workload: Workload) -> list[float]:
    spent: dict[str, float] = collections.defaultdict(float)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            spent[part] += time.perf_counter() - start
            return result

        return call

    def all_timed(part: str, module: Any) -> Any:
        return SimpleNamespace(
            **{k: timed(part, f) for k, f in vars(module).items() if callable(f)}
        )

    epoch = next(training.ours(workload))
    epoch()
    with (
        mock.patch.object(Adam, "step", timed("optimizer", Adam.step)),
        mock.patch.multiple(
            tape,
            multiply=timed("products", product.multiply),
            batchnorm=all_timed("BatchNorm", batchnorm),
            running=all_timed("BatchNorm", running),
            dense=all_timed("activations and loss", dense),
            gather=all_timed("gathering", gather),
        ),
    ):
        for _ in range(EPOCHS):
            timed("all", epoch)()
    found = [spent[part] / spent["all"] for part in PARTS]
    return [*found, 1 - sum(found), spent["all"] / EPOCHS]


def breakdown() -> str:
    rows = []
    for workload in WORKLOADS.values():
        if workload.operation == "Training" and workload.core:
            *parts, seconds = shares(workload)
            rows.append([workload.name, f"{seconds:.3f}", *(f"{part:.1%}" for part in parts)])
    return table(["share of an epoch", "seconds", *PARTS, "the rest"], rows)
