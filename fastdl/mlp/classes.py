"""Stores class labels in a file, which holds no arrays of Python objects."""

import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np

from fastdl._core.state import check_keys
from fastdl._core.types import Array

_PLAIN = (str, int, float, np.generic)

# For each other type of label, the arguments from which its constructor rebuilds it.
# Loading calls only these constructors.
_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins:bytes": lambda data: (tuple(data),),
    "datetime:date": lambda date: date.timetuple()[:3],
    "datetime:datetime": lambda moment: (*moment.timetuple()[:6], moment.microsecond),
    "datetime:time": lambda time: (time.hour, time.minute, time.second, time.microsecond),
    "datetime:timedelta": lambda span: (span.days, span.seconds, span.microseconds),
    "decimal:Decimal": lambda number: (str(number),),
    "fractions:Fraction": lambda number: (number.numerator, number.denominator),
    "pandas:Interval": lambda interval: (interval.left, interval.right, interval.closed),
    "pandas:Period": lambda period: (period.start_time, period.freqstr),
    "pandas:Timedelta": lambda span: (span.asm8,),
    "pandas:Timestamp": lambda moment: (moment.isoformat(),),
    "uuid:UUID": lambda identifier: (identifier.hex,),
}


def to_stored(classes: Array) -> Array | list[Any]:
    return [_encode(label) for label in classes] if classes.dtype.hasobject else classes.copy()


def from_stored(stored: Array | list[Any]) -> Array:
    if isinstance(stored, list):
        return np.fromiter(map(_decode, stored), object)
    return np.array(stored)


def check_storable(classes: Array) -> None:
    """Refuses, before any training, labels with which a network could not be saved."""
    if not classes.dtype.hasobject:
        return
    for label in classes:
        if _decode(_encode(label)) != label:
            raise _cannot_store(label)


def _encode(label: Any) -> Any:
    if isinstance(label, _PLAIN):
        return label
    if isinstance(label, tuple):
        return tuple(map(_encode, label))
    package = type(label).__module__.partition(".")[0]
    name = f"{package}:{type(label).__name__}"
    if name not in _ARGUMENTS:
        raise _cannot_store(label)
    return {"type": name, "arguments": _encode(_ARGUMENTS[name](label))}


def _decode(stored: Any) -> Any:
    if isinstance(stored, tuple):
        return tuple(map(_decode, stored))
    if not isinstance(stored, dict):
        return stored
    check_keys(stored, ["type", "arguments"], "a stored label")
    if stored["type"] not in _ARGUMENTS:
        raise ValueError(f"a stored label has the unknown type {stored['type']!r}")
    return pkgutil.resolve_name(stored["type"])(*_decode(stored["arguments"]))


def _cannot_store(label: object) -> TypeError:
    return TypeError(
        f"the label {label!r} is a {type(label).__name__} that MLP.save cannot store; "
        "use strings or integers as labels"
    )
