"""Remembers how each layer last ran, for `explain`."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary


@dataclass(slots=True)
class Record:
    """Which passes of a layer's last call ran on the kernels, and why one did not."""

    passes: tuple[str, ...] = ()
    reason: str | None = "the layer has not run yet, or only inside compiled code"


# Kept apart from the layers, so that no copy, pickle or trace of a layer includes its record.
_records: WeakKeyDictionary[Any, Record] = WeakKeyDictionary()


def record_of(layer: Any) -> Record:
    record = _records.get(layer)
    if record is None:
        record = _records[layer] = Record()
    return record
