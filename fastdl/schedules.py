"""Learning rates as pure functions of the step k, which counts updates from 0.

Schedules can be compared, pickled and stored in a `state_dict`.

Examples:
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

# `grow_batch` finds a step by going through all the epochs before it. Without a limit, a damaged
# state could make that take for ever.
_MAX_GROWING_EPOCHS = 10**7
_MAX_NESTING = 100


class Schedule(Generic[Value]):
    """What the functions of this module return. Call it with a step to get that step's value.

    It remembers the function and the arguments that made it, so that it can be stored.
    """

    def __init__(self, name: str, formula: Callable[[int], Value], **arguments: Any) -> None:
        self._name = name
        self._formula = formula
        self._arguments = arguments

    def __call__(self, step: int) -> Value:
        return self._formula(check_integer(step, "step", 0))

    def __repr__(self) -> str:
        function, dot, part = self._name.partition(".")
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{function}({arguments}){dot}{part}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(self._name)

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self._name, "arguments": self._arguments}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(vars(_rebuild(state["name"], state["arguments"])))


def _decay(
    name: str,
    factor: Callable[[float, float], float],
    lr: float,
    decay_rate: float,
    decay_steps: int,
    staircase: bool,
) -> Schedule[float]:
    lr = check_non_negative(lr, "lr")
    decay_rate = check_non_negative(decay_rate, "decay_rate")
    decay_steps = check_integer(decay_steps, "decay_steps", 1)
    staircase = check_flag(staircase, "staircase")

    def rate(k: int) -> float:
        return lr * factor(decay_rate, k // decay_steps if staircase else k / decay_steps)

    return Schedule(
        name, rate, lr=lr, decay_rate=decay_rate, decay_steps=decay_steps, staircase=staircase
    )


def inverse_time(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """A rate that falls in inverse proportion to time.

    At step k::

        rate = lr / (1 + decay_rate·x), where x = k/decay_steps

    Args:
        lr: The rate at step 0.
        decay_rate: How fast the rate falls.
        decay_steps: The number of steps in which x grows by 1.
        staircase: Whether to round x down, so that the rate falls only every `decay_steps`.
    """
    return _decay(
        "inverse_time", lambda rate, x: 1 / (1 + rate * x), lr, decay_rate, decay_steps, staircase
    )


def exponential(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """A rate that is multiplied by a constant factor every `decay_steps`.

    At step k::

        rate = lr·decay_rateˣ, where x = k/decay_steps

    Args:
        lr: The rate at step 0.
        decay_rate: The factor.
        decay_steps: The number of steps in which x grows by 1.
        staircase: Whether to round x down, so that the rate falls only every `decay_steps`.
    """
    return _decay("exponential", math.pow, lr, decay_rate, decay_steps, staircase)


def natural_exp(
    lr: float, decay_rate: float, decay_steps: int, *, staircase: bool = False
) -> Schedule[float]:
    """An exponential decay that is given by its exponent.

    At step k::

        rate = lr·exp(-decay_rate·x), where x = k/decay_steps

    Args:
        lr: The rate at step 0.
        decay_rate: How fast the rate falls.
        decay_steps: The number of steps in which x grows by 1.
        staircase: Whether to round x down, so that the rate falls only every `decay_steps`.
    """
    return _decay(
        "natural_exp", lambda rate, x: math.exp(-rate * x), lr, decay_rate, decay_steps, staircase
    )


def polynomial(
    lr: float, decay_steps: int, *, end_lr: float = 1e-4, power: float = 1.0, cycle: bool = False
) -> Schedule[float]:
    """A rate that falls from `lr` to `end_lr` along a power of the time left, and then stays.

    At step k::

        rate = (lr - end_lr)·(1 - k/D)ᵖ + end_lr, where D = decay_steps

    Args:
        lr: The rate at step 0.
        decay_steps: The step at which the rate reaches `end_lr`.
        end_lr: The final rate.
        power: The exponent p. At 1 the rate falls in a straight line.
        cycle: Whether D grows to the next multiple of `decay_steps` whenever k passes it.
    """
    lr = check_non_negative(lr, "lr")
    end_lr = check_non_negative(end_lr, "end_lr")
    decay_steps = check_integer(decay_steps, "decay_steps", 1)
    power = check_positive(power, "power")
    cycle = check_flag(cycle, "cycle")

    def rate(k: int) -> float:
        span = decay_steps * max(1, -(-k // decay_steps)) if cycle else decay_steps
        return (lr - end_lr) * math.pow(1 - min(k, span) / span, power) + end_lr

    return Schedule(
        "polynomial", rate, lr=lr, decay_steps=decay_steps, end_lr=end_lr, power=power, cycle=cycle
    )


def piecewise(boundaries: Sequence[int], values: Sequence[float]) -> Schedule[float]:
    """A rate that is constant between given steps.

    Args:
        boundaries: The steps at which the rate changes, in increasing order.
        values: The first rate, and then the rate that starts at each boundary.
    """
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
    """A rate that falls from `lr` to `end_lr` along half a cosine, and then stays.

    Args:
        lr: The rate at step 0.
        decay_steps: The step at which the rate reaches `end_lr`.
        end_lr: The final rate.
    """
    lr = check_non_negative(lr, "lr")
    end_lr = check_non_negative(end_lr, "end_lr")
    decay_steps = check_integer(decay_steps, "decay_steps", 1)

    def rate(k: int) -> float:
        return end_lr + (lr - end_lr) * (1 + math.cos(math.pi * min(k / decay_steps, 1))) / 2

    return Schedule("cosine", rate, lr=lr, decay_steps=decay_steps, end_lr=end_lr)


def warmup(schedule: Rate, steps: int) -> Schedule[float]:
    """A rate that rises in a straight line, and then follows another schedule from its start.

    Args:
        schedule: A number or a schedule, which begins when the warm-up ends.
        steps: The length of the warm-up. The first step has 1/steps of the full rate, not 0.
    """
    schedule = check_rate(schedule, "schedule")
    steps = check_integer(steps, "steps", 0)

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

    If `schedule` has fallen by a factor A at the start of an epoch, that epoch's batch is A times
    as large, and the rate stays where it was. Once the batch has reached `max_batch_size`, the rate
    falls instead. During a warm-up the batch does not grow.

    Args:
        schedule: The learning rate of a run that keeps `batch_size` throughout.
        batch_size: The size of the first epoch's batches.
        max_batch_size: The size at which the batch stops growing.
        num_samples: The number of rows in an epoch.
        drop_last: The value given to `Batches`, since it changes the length of an epoch.
        merge_last: The value given to `Batches`, for the same reason.

    Returns:
        The rate by step, for an optimizer, and the batch size by epoch, for `Batches`.

    Examples:
        >>> halving = fastdl.schedules.exponential(0.8, 0.5, decay_steps=10)
        >>> lr, size = fastdl.schedules.grow_batch(
        ...     halving, batch_size=10, max_batch_size=20, num_samples=100
        ... )
        >>> [size(epoch) for epoch in range(3)], [lr(k) for k in (0, 10, 15)]
        ([10, 20, 20], [0.8, 0.8, 0.4])
    """
    schedule = check_rate(schedule, "schedule")
    if _grows_batch(schedule):
        raise ValueError("schedule must be the rate for a fixed batch, but is from grow_batch")
    batch_size = check_integer(batch_size, "batch_size", 1)
    max_batch_size = check_integer(max_batch_size, "max_batch_size", batch_size)
    num_samples = check_integer(num_samples, "num_samples", 1)
    drop_last = check_flag(drop_last, "drop_last")
    merge_last = check_flag(merge_last, "merge_last")
    growth = _BatchGrowth(
        schedule,
        first_size=batch_size,
        largest_size=max(batch_size, min(max_batch_size, num_samples)),
        num_samples=num_samples,
        has_short_batch=not (drop_last or merge_last),
    )
    arguments = {
        "schedule": schedule,
        "batch_size": batch_size,
        "max_batch_size": max_batch_size,
        "num_samples": num_samples,
        "drop_last": drop_last,
        "merge_last": merge_last,
    }
    return (
        Schedule("grow_batch.lr", growth.rate, **arguments),
        Schedule("grow_batch.batch_size", growth.size, **arguments),
    )


class _BatchGrowth:
    """The two functions of `grow_batch`. Asked in order, each call takes constant time."""

    def __init__(
        self,
        schedule: Rate,
        *,
        first_size: int,
        largest_size: int,
        num_samples: int,
        has_short_batch: bool,
    ) -> None:
        self._schedule = schedule
        self._first_size = first_size
        self._largest_size = largest_size
        self._num_samples = num_samples
        self._has_short_batch = has_short_batch
        self._first_epoch_steps = self._steps_per_epoch(first_size)
        self._known_warmup_epochs = 0
        self._last_found = (0, 0)  # An epoch, and its first step.

    def _steps_per_epoch(self, size: int) -> int:
        if self._has_short_batch:
            return -(-self._num_samples // size)
        return max(1, self._num_samples // size)

    def _fixed_batch_rate(self, epoch: int) -> float:
        """The rate at the start of this epoch in a run whose batch does not grow."""
        return _at(self._schedule, epoch * self._first_epoch_steps)

    def _warmup_epochs(self, limit: int) -> int:
        """For how many of the first `limit` epochs the rate keeps rising."""
        epoch = self._known_warmup_epochs
        while epoch < limit and self._fixed_batch_rate(epoch + 1) > self._fixed_batch_rate(epoch):
            epoch += 1
        self._known_warmup_epochs = epoch
        return min(epoch, limit)

    def size(self, epoch: int) -> int:
        _check_epoch_count(epoch)
        peak = self._fixed_batch_rate(self._warmup_epochs(epoch))
        current = self._fixed_batch_rate(epoch)
        if current >= peak:
            return self._first_size
        if self._first_size * peak >= self._largest_size * current:
            return self._largest_size
        return round(self._first_size * peak / current)

    def rate(self, step: int) -> float:
        _check_epoch_count(step // self._first_epoch_steps)  # No epoch is longer than the first.
        epoch, first_step = self._last_found
        if first_step > step:
            epoch = first_step = 0
        size = self.size(epoch)
        while (next_first_step := first_step + self._steps_per_epoch(size)) <= step:
            epoch += 1
            first_step = next_first_step
            size = self.size(epoch)
        self._last_found = (epoch, first_step)
        if self._warmup_epochs(epoch + 1) > epoch:
            return _at(self._schedule, step)
        return self._fixed_batch_rate(epoch) * (size / self._first_size)


def _check_epoch_count(epoch: int) -> None:
    if epoch > _MAX_GROWING_EPOCHS:
        raise ValueError(f"grow_batch covers {_MAX_GROWING_EPOCHS} epochs, but not epoch {epoch}")


def _grows_batch(schedule: object) -> bool:
    if not isinstance(schedule, Schedule):
        return False
    inner = schedule._arguments.get("schedule")
    return schedule._name.startswith("grow_batch") or _grows_batch(inner)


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
    """Repeats the call that made a schedule. Pickles from release 0.1.0 name this function."""
    if name not in _MAKERS:
        raise ValueError(f"there is no schedule named {name!r}")
    return _MAKERS[name](**arguments)


def to_state(value: object) -> Any:
    """A number or a built-in schedule as plain data, and None if it involves another function."""
    if not isinstance(value, Schedule) or value._name not in _MAKERS:
        return None if callable(value) else value
    arguments = {name: to_state(argument) for name, argument in value._arguments.items()}
    if None in arguments.values():
        return None
    return {"name": value._name, "arguments": copy.deepcopy(arguments)}


def from_state(state: Any) -> Any:
    """Undoes `to_state`."""
    return _from_state(state, depth=0)


def _from_state(state: Any, depth: int) -> Any:
    if not isinstance(state, Mapping):
        return state
    if depth > _MAX_NESTING:
        raise ValueError(f"a stored schedule nests over {_MAX_NESTING} deep")
    check_keys(state, ["name", "arguments"], "a stored schedule")
    stored = dict(state["arguments"])
    arguments = {name: _from_state(value, depth + 1) for name, value in stored.items()}
    return _rebuild(state["name"], arguments)


def resume(state: Any, current: Any, *, name: str, at: int) -> Any:
    """The value that a setting takes when a state is loaded.

    Args:
        state: What `to_state` gave for the setting.
        current: The setting's value in the object that is being loaded.
        name: The name of the setting.
        at: The step or epoch at which the run goes on. A stored schedule must reach that far.
    """
    if state is None:
        if not callable(current):
            raise ValueError(
                f"the state's {name} was a custom function, which a state cannot hold; "
                f"set {name} to that function before loading the state"
            )
        return current
    value = from_state(state)
    if isinstance(value, Schedule):
        try:
            value(at)
        except OverflowError:
            raise ValueError(f"the state's {name}, {value!r}, overflows at {at}") from None
    return value
