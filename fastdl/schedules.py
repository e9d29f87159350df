"""Learning rates as pure functions of the step k, which counts updates from 0.

They can be compared, pickled and stored in a `state_dict`.

>>> schedule = fastdl.schedules.warmup(fastdl.schedules.cosine(1.0, 10), 2)
>>> schedule
warmup(schedule=cosine(lr=1.0, decay_steps=10, end_lr=0.0), steps=2)
>>> [round(schedule(k), 3) for k in (0, 1, 7, 12, 99)]
[0.5, 1.0, 0.5, 0.0, 0.0]
"""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from fastdl._core.scalars import (
    check_flag,
    check_integer,
    check_non_negative,
    check_positive,
    check_rate,
)
from fastdl._core.state import check_keys
from fastdl._core.types import Rate

__all__ = [
    "Schedule",
    "cosine",
    "exponential",
    "grow_batch",
    "inverse_time",
    "natural_exp",
    "piecewise",
    "polynomial",
    "warmup",
]

Value = TypeVar("Value")


class Schedule(Generic[Value]):
    """A function of the step that remembers the call in this module that made it."""

    def __init__(self, name: str, formula: Callable[[int], Value], **arguments: Any) -> None:
        self._name, self._formula, self._arguments = name, formula, arguments

    def __call__(self, step: int) -> Value:
        return self._formula(check_integer(step, "step", 0))

    def __repr__(self) -> str:
        function, dot, part = self._name.partition(".")
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{function}({arguments}){dot}{part}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._name, self._arguments)


def _decay(
    name: str,
    factor: Callable[[float, float], float],
    lr: float,
    decay_rate: float,
    decay_steps: int,
    staircase: bool,
) -> Schedule[float]:
    lr, decay_rate = check_non_negative(lr, "lr"), check_non_negative(decay_rate, "decay_rate")
    decay_steps, staircase = (
        check_integer(decay_steps, "decay_steps", 1),
        check_flag(staircase, "staircase"),
    )

    def rate(k: int) -> float:
        return lr * factor(decay_rate, k // decay_steps if staircase else k / decay_steps)

    return Schedule(
        name, rate, lr=lr, decay_rate=decay_rate, decay_steps=decay_steps, staircase=staircase
    )


def inverse_time(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """lr / (1 + decay_rate·x), where x = k/decay_steps, rounded down with `staircase`."""
    return _decay(
        "inverse_time", lambda rate, x: 1 / (1 + rate * x), lr, decay_rate, decay_steps, staircase
    )


def exponential(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """lr·decay_rateˣ, where x = k/decay_steps, rounded down with `staircase`."""
    return _decay("exponential", math.pow, lr, decay_rate, decay_steps, staircase)


def natural_exp(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """lr·exp(-decay_rate·x), where x = k/decay_steps, rounded down with `staircase`."""
    return _decay(
        "natural_exp", lambda rate, x: math.exp(-rate * x), lr, decay_rate, decay_steps, staircase
    )


def polynomial(
    lr: float, decay_steps: int, *, end_lr: float = 1e-4, power: float = 1.0, cycle: bool = False
) -> Schedule[float]:
    """(lr - end_lr)·(1 - k/D)ᵖ + end_lr, with D = decay_steps, and then end_lr.

    With `cycle`, D instead grows to the next multiple of decay_steps whenever k passes it.
    """
    lr, end_lr = check_non_negative(lr, "lr"), check_non_negative(end_lr, "end_lr")
    decay_steps = check_integer(decay_steps, "decay_steps", 1)
    power, cycle = check_positive(power, "power"), check_flag(cycle, "cycle")

    def rate(k: int) -> float:
        span = decay_steps * max(1, -(-k // decay_steps)) if cycle else decay_steps
        return (lr - end_lr) * math.pow(1 - min(k, span) / span, power) + end_lr

    return Schedule(
        "polynomial", rate, lr=lr, decay_steps=decay_steps, end_lr=end_lr, power=power, cycle=cycle
    )


def piecewise(boundaries: Sequence[int], values: Sequence[float]) -> Schedule[float]:
    """values[0] while k < boundaries[0], then values[1] while k < boundaries[1], and so on."""
    steps = [check_integer(step, "a boundary", 0) for step in boundaries]
    rates = [check_non_negative(value, "a value") for value in values]
    if len(rates) != len(steps) + 1:
        raise ValueError(f"{len(steps)} boundaries need {len(steps) + 1} values, not {len(rates)}")
    if any(early >= late for early, late in itertools.pairwise(steps)):
        raise ValueError(f"boundaries must increase, not be {steps}")
    return Schedule(
        "piecewise", lambda k: rates[bisect.bisect_right(steps, k)], boundaries=steps, values=rates
    )


def cosine(lr: float, decay_steps: int, *, end_lr: float = 0.0) -> Schedule[float]:
    """Half a cosine from lr at k = 0 to end_lr at k = decay_steps, and then end_lr."""
    lr, end_lr = check_non_negative(lr, "lr"), check_non_negative(end_lr, "end_lr")
    decay_steps = check_integer(decay_steps, "decay_steps", 1)

    def rate(k: int) -> float:
        return end_lr + (lr - end_lr) * (1 + math.cos(math.pi * min(k / decay_steps, 1))) / 2

    return Schedule("cosine", rate, lr=lr, decay_steps=decay_steps, end_lr=end_lr)


def warmup(schedule: Rate, steps: int) -> Schedule[float]:
    """Rises in `steps` equal steps to the start of `schedule`, and then follows it from there.

    No update is wasted at rate 0: the first has 1/steps of the full rate.
    """
    schedule, steps = check_rate(schedule, "schedule"), check_integer(steps, "steps", 0)

    def rate(k: int) -> float:
        return _at(schedule, 0) * ((k + 1) / steps) if k < steps else _at(schedule, k - steps)

    return Schedule("warmup", rate, schedule=schedule, steps=steps)


def grow_batch(
    schedule: Rate,
    *,
    batch_size: int,
    max_batch_size: int,
    num_samples: int,
    drop_last: bool = False,
    merge_last: bool = False,
) -> tuple[Schedule[float], Schedule[int]]:
    """Grows the batch in place of decaying the rate (Smith et al., arXiv 1711.00489).

    `schedule` is the rate of a run at `batch_size`. Where that has fallen by a factor A at the
    start of an epoch, the epoch's batch grows by A, up to `max_batch_size`, and the rate falls by
    what remains. A warm-up runs its course first, at `batch_size`.
    Give `drop_last` and `merge_last` as to `Batches`: they change an epoch's length.

    Returns:
        The rate by step, for an optimizer, and the batch size by epoch, for `Batches`.

    >>> halving = fastdl.schedules.exponential(0.8, 0.5, decay_steps=10)
    >>> lr, size = fastdl.schedules.grow_batch(
    ...     halving, batch_size=10, max_batch_size=20, num_samples=100
    ... )
    >>> [size(epoch) for epoch in range(3)], [lr(k) for k in (0, 10, 15)]
    ([10, 20, 20], [0.8, 0.8, 0.4])
    """
    schedule, batch_size = (
        check_rate(schedule, "schedule"),
        check_integer(batch_size, "batch_size", 1),
    )
    max_batch_size = check_integer(max_batch_size, "max_batch_size", batch_size)
    num_samples = check_integer(num_samples, "num_samples", 1)
    drop_last, merge_last = check_flag(drop_last, "drop_last"), check_flag(merge_last, "merge_last")
    largest = max(batch_size, min(max_batch_size, num_samples))

    def length(size: int) -> int:
        return max(1, num_samples // size) if drop_last or merge_last else -(-num_samples // size)

    def decayed(epoch: int) -> float:
        return _at(schedule, epoch * length(batch_size))

    def warm_epochs(at_most: int) -> int:
        return next((k for k in range(at_most) if decayed(k + 1) <= decayed(k)), at_most)

    def size_in(epoch: int) -> int:
        peak, now = decayed(warm_epochs(epoch)), decayed(epoch)
        if now >= peak:
            return batch_size
        return largest if batch_size * peak >= largest * now else round(batch_size * peak / now)

    recent = [(0, 0)]  # The last epoch found and its first step: asked in order, each is O(1).

    def rate(k: int) -> float:
        epoch, start = found if (found := recent[0])[1] <= k else (0, 0)
        while (end := start + length(size_in(epoch))) <= k:
            epoch, start = epoch + 1, end
        recent[0] = epoch, start
        if warm_epochs(epoch + 1) > epoch:
            return _at(schedule, k)
        return decayed(epoch) * (size_in(epoch) / batch_size)

    arguments = {
        "schedule": schedule,
        "batch_size": batch_size,
        "max_batch_size": max_batch_size,
        "num_samples": num_samples,
        "drop_last": drop_last,
        "merge_last": merge_last,
    }
    return (
        Schedule("grow_batch.lr", rate, **arguments),
        Schedule("grow_batch.batch_size", size_in, **arguments),
    )


def _at(schedule: Rate, step: int) -> float:
    return schedule(step) if callable(schedule) else schedule


_MAKERS: dict[str, Callable[..., Schedule[Any]]] = {
    **{
        maker.__name__: maker
        for maker in (cosine, exponential, inverse_time, natural_exp, piecewise, polynomial, warmup)
    },
    "grow_batch.lr": lambda **arguments: grow_batch(**arguments)[0],
    "grow_batch.batch_size": lambda **arguments: grow_batch(**arguments)[1],
}


def _rebuild(name: str, arguments: Mapping[str, Any]) -> Schedule[Any]:
    if name not in _MAKERS:
        raise ValueError(f"there is no schedule named {name!r}")
    return _MAKERS[name](**arguments)


def to_state(value: object) -> Any:
    """A number or a built-in schedule as plain data, and None for any other function."""
    if not isinstance(value, Schedule) or value._name not in _MAKERS:
        return None if callable(value) else value
    arguments = {name: to_state(argument) for name, argument in value._arguments.items()}
    if None in arguments.values():
        return None
    return {"name": value._name, "arguments": copy.deepcopy(arguments)}


def from_state(state: Any, otherwise: Any = None) -> Any:
    """Undoes `to_state`, with `otherwise` in place of what could not be stored."""
    if not isinstance(state, Mapping):
        return otherwise if state is None else state
    check_keys(state, ["name", "arguments"], "a stored schedule")
    arguments = {name: from_state(value) for name, value in dict(state["arguments"]).items()}
    return _rebuild(state["name"], arguments)
