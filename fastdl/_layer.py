"""What layers share: settings that are checked, arrays that stay linked, and their state."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fastdl._kernels.batchnorm import Saved
from fastdl._kernels.scalars import integer
from fastdl._state import check_keys, copy_for
from fastdl._types import Array, State


class Layer:
    """Assigning to a setting checks it, and assigning to an array copies into that array."""

    # Each setting with its check, and the arrays that a state holds.
    _checks: ClassVar[Mapping[str, Callable[[Any, str], Any]]]
    _stored: ClassVar[tuple[str, ...]]
    _gradients: ClassVar[tuple[str, ...]] = ()
    # From the last forward. A list, so that the hot path need not go through __setattr__.
    _saved: list[Saved]

    def __init__(self, **attributes: Any) -> None:
        self._saved = []
        for name, value in attributes.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._checks:
            vars(self)[name] = self._checks[name](value, name)
        elif name in vars(self) and name in self._stored + self._gradients:
            target = vars(self)[name]
            target[...] = copy_for(target, value, name)
        else:
            super().__setattr__(name, value)

    def _last_saved(self) -> Saved:
        if not self._saved:
            raise RuntimeError("backward must follow a forward with training=True")
        return self._saved[0]

    def state_dict(self) -> State:
        """A copy of the settings and of the arrays that the layer has learned."""
        state = {name: getattr(self, name) for name in self._checks}
        return state | {name: getattr(self, name).copy() for name in self._stored}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, settings included. If it raises, nothing changed."""
        check_keys(state, [*self._checks, *self._stored])
        settings = {name: check(state[name], name) for name, check in self._checks.items()}
        arrays: dict[str, Array] = {
            name: copy_for(getattr(self, name), state[name], f"state[{name!r}]")
            for name in self._stored
        }
        for name, value in (settings | arrays).items():
            setattr(self, name, value)

    def __getstate__(self) -> State:
        return vars(self) | {"_saved": []}

    def __repr__(self) -> str:
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in self._checks)
        return f"{type(self).__name__}({len(getattr(self, self._stored[0]))}{settings})"


def optional(check: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    return lambda value, name: None if value is None else check(value, name)


def axis_number(value: Any, name: str) -> int:
    return integer(value, name, -64)
