"""Where an epoch of `MLP.fit` spends its time.

Python's profilers do not see calls of compiled functions. So each of those is wrapped in a timer,
and counted towards a part by the name of the module that defines it.
"""

import collections
import contextlib
import importlib.machinery
import inspect
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import fastdl
from bench.harness.markdown import table
from bench.harness.workload import Workload
from bench.mlp import contenders
from bench.workloads import matching

EPOCHS = 3
# The first prefix that matches a module's name decides.
PARTS = {
    "fastdl.dense._product": "products",
    "fastdl.optim": "optimizer",
    "fastdl.norm": "BatchNorm and standardizing",
    "fastdl.dense": "activations and loss",
    "fastdl.data": "gathering",
}


class Timers:
    """Adds up seconds by part. A timed call inside another counts towards the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._running = False

    def wrap(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            if self._running:
                return function(*arguments, **options)
            self._running = True
            start = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds[part] += time.perf_counter() - start
            self._running = False
            return result

        return timed


def _part_of(value: object) -> str | None:
    """The part that a compiled function of fastdl belongs to, or None for anything else."""
    if not inspect.isroutine(value):
        return None
    # `__module__` would give the public path, for a function that has one.
    module = getattr(value, "__globals__", {}).get("__name__", "")
    loader = getattr(sys.modules.get(module), "__loader__", None)
    if not isinstance(loader, importlib.machinery.ExtensionFileLoader):
        return None
    return next((part for prefix, part in PARTS.items() if module.startswith(prefix)), None)


@contextlib.contextmanager
def _timing_the_kernels() -> Iterator[Timers]:
    timers = Timers()
    modules = [module for name, module in sys.modules.items() if name.startswith("fastdl.")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name, value in list(vars(module).items()):
                if part := _part_of(value):
                    stack.enter_context(mock.patch.object(module, name, timers.wrap(value, part)))
        # The optimizer's kernel is a method of a compiled class, which cannot be patched.
        step = timers.wrap(fastdl.Adam.step, "optimizer")
        stack.enter_context(mock.patch.object(fastdl.Adam, "step", step))
        yield timers


def _breakdown_row(workload: Workload) -> list[str]:
    with _timing_the_kernels() as timers:
        epoch = next(contenders.ours(workload))
        epoch()
        timers.seconds.clear()
        total = timeit.timeit(epoch, number=EPOCHS)
    if unseen := [part for part in PARTS.values() if part not in timers.seconds]:
        raise RuntimeError(f"no call was timed for {unseen}; check PARTS against what MLP calls")
    shares = [timers.seconds[part] / total for part in PARTS.values()]
    shares.append(1 - sum(shares))
    return [workload.name, f"{total / EPOCHS:.3f}", *(f"{share:.1%}" for share in shares)]


def breakdown() -> str:
    # On a narrower network, the timers would take as long as the kernels.
    rows = map(_breakdown_row, matching("Training epoch: 784.* main$"))
    return table(["share of an epoch", "seconds", *PARTS.values(), "the rest"], rows)
