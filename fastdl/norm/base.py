"""What layers share: settings that are checked, arrays that stay linked, and their state."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from fastdl._core.arrays import MAX_DIMENSIONS, float_dtype
from fastdl._core.scalars import check_integer
from fastdl._core.state import check_keys, copy_for, copy_into
from fastdl._core.types import Array, State
from fastdl.norm._batchnorm import Saved, backward


class Linked:
    """An array in one of its layer's dicts. Assigning to it copies into it."""

    def __init__(self, holder: str, key: str) -> None:
        self._holder, self._key = holder, key

    def __get__(self, layer: object, owner: type | None = None) -> Array:
        array: Array = self if layer is None else getattr(layer, self._holder)[self._key]  # type: ignore[assignment]
        return array

    def __set__(self, layer: object, value: object) -> None:
        target = self.__get__(layer)
        target[...] = copy_for(target, value, self._key)


class Layer:
    """Assigning to a setting checks it."""

    # Each setting with its check, and the `Linked` arrays that a state holds.
    _checks: ClassVar[Mapping[str, Callable[[Any, str], Any]]]
    _stored: ClassVar[tuple[str, ...]]
    # From the last forward. A list, so that the hot path need not go through __setattr__.
    _saved: list[Saved]

    def __init__(self, **settings: Any) -> None:
        self._saved = []
        for name, value in settings.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(
            name, self._checks[name](value, name) if name in self._checks else value
        )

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
        copy_into(
            [getattr(self, name) for name in self._stored],
            [state[name] for name in self._stored],
            [f"state[{name!r}]" for name in self._stored],
        )
        vars(self).update(settings)

    def __getstate__(self) -> State:
        return vars(self) | {"_saved": []}

    def __repr__(self) -> str:
        settings = "".join(f", {name}={getattr(self, name)!r}" for name in self._checks)
        return f"{type(self).__name__}({len(getattr(self, self._stored[0]))}{settings})"


class Affine(Layer):
    """A layer with gamma and beta. `params` and `grads` are dicts of them, for an optimizer."""

    gamma, beta = Linked("params", "gamma"), Linked("params", "beta")
    dgamma, dbeta = Linked("grads", "gamma"), Linked("grads", "beta")

    def __init__(self, zeros: Array, **settings: Any) -> None:
        super().__init__(**settings)
        self.params: dict[str, Array] = {"gamma": zeros + 1, "beta": zeros.copy()}
        self.grads: dict[str, Array] = {"gamma": zeros.copy(), "beta": zeros.copy()}

    def backward(self, dy: Any, *, out: Array | None = None) -> Array:
        """Returns dx, and overwrites `dgamma` and `dbeta`."""
        return backward(dy, self._last_saved(), out, self.grads["gamma"], self.grads["beta"])[0]


def feature_zeros(num_features: int, dtype: Any) -> Array:
    return np.zeros(check_integer(num_features, "num_features", 1), float_dtype(dtype))


def axis_number(value: Any, name: str) -> int:
    return check_integer(value, name, -MAX_DIMENSIONS)
