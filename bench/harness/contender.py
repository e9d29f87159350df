"""A contender is one library's code for a workload. This is what all contenders share."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bench.harness.workload import Shape, Workload


class Call(NamedTuple):
    """A function to time, for the contenders that need more than the function itself.

    Attributes:
        function: What is timed.
        before: Runs before each call, outside the timing.
        threads: fastdl's thread count meanwhile, if not the default.
    """

    function: Callable[[], object]
    before: Callable[[], object] | None = None
    threads: int | None = None


# A contender builds its inputs, and then yields a function for each way that it can do the work.
# The fastest way counts. It yields nothing if it cannot do the work.
Calls = Iterator[Callable[[], object] | Call]
Contender = Callable[[Workload], Calls]
# By operation, and then by name. The part of a name before any comma is its library.
Contenders = dict[str, dict[str, Contender]]

_MOST_DRAWN = 1_000_003


def library_of(name: str) -> str:
    return name.partition(",")[0]


def noise(shape: Shape, workload: Workload) -> Any:
    """Random values of the workload's dtype, starting its `offset` elements into their memory.

    Large arrays repeat a smaller draw, which saves time.
    """
    count = math.prod(shape)
    offset = workload.spec.get("offset", 0)
    dtype = np.dtype(workload.spec.get("dtype", "float32"))
    rng = np.random.default_rng(count)
    drawn = min(count + offset, _MOST_DRAWN)
    values = rng.standard_normal(drawn) if dtype.kind == "f" else rng.integers(0, 256, drawn)
    return np.resize(values.astype(dtype), count + offset)[offset:].reshape(shape)


def input_array(workload: Workload) -> Any:
    return noise(workload.spec["shape"], workload)


def input_tensor(workload: Workload) -> Any:
    """The input in PyTorch's own memory, which is aligned as PyTorch prefers."""
    import torch

    layout = torch.contiguous_format
    if workload.spec.get("channels_last"):
        layout = torch.channels_last if len(workload.spec["shape"]) == 4 else torch.channels_last_3d
    return torch.from_numpy(input_array(workload)).clone(memory_format=layout)


def import_jax() -> Any:
    import jax

    jax.config.update("jax_enable_x64", True)  # float32 arrays stay float32.
    return jax


def torch_compile(function: Any, **options: Any) -> Any:
    """`torch.compile` for exactly these shapes. It compiles at the first call, which is not timed.

    Inductor keeps what it compiles in its cache on disk, for later runs.
    """
    import torch

    # After a few rows of other shapes, PyTorch would give up and run the function uncompiled.
    torch.compiler.reset()
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    return torch.compile(function, dynamic=False, options=options or None)


def unfused_steps(optimizer: Any) -> Iterator[Callable[[], object]]:
    """A PyTorch optimizer's step with and without `foreach`, since either can be the faster."""
    for foreach in (True, False):

        def step(foreach: bool = foreach) -> None:
            optimizer.param_groups[0]["foreach"] = foreach
            optimizer.step()

        yield step
