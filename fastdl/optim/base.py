"""What all optimizers share: settings, state, and copying and restoring both."""

import copy
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, SupportsIndex

import numpy as np

from fastdl import schedules
from fastdl._core.buffers import is_partial_view, zeros_beside
from fastdl._core.scalars import check_integer, check_non_negative, check_rate
from fastdl._core.state import check_keys, copy_for
from fastdl._core.types import Array, Nested, Rate, State
from fastdl.optim._rules import Rule
from fastdl.optim._step import Stepper


class Optimizer(Stepper):
    """The base of the optimizers, which update your own arrays in place.

    A step clips the gradients, decays the weights and updates them, in one pass over memory.
    Each setting is an attribute, and can be assigned between steps.

    Args:
        params: A float32 or float64 array, or any nesting of lists, tuples and dicts of them.
            Each step updates the arrays that the containers hold at that time.
        lr: The learning rate, or a function from the step count (from 0) to the rate.
        weight_decay: λ, a number, or numbers that nest like `params`.
        decoupled_decay: Whether decay is w ← (1 - lr·λ)w, instead of g ← g + λw.
        max_grad_norm: Scales all gradients down so that their joint norm is at most this.
        maximize: Whether to climb the gradient.
        check_finite: Whether a gradient that is not finite, or whose square overflows after
            clipping, raises FloatingPointError with nothing written. It costs one read of the
            gradients, which `max_grad_norm` shares.
    """

    _rule_type: ClassVar[Callable[..., Rule]]
    _formula_name: ClassVar[str]
    _settings: State
    _slots: dict[str, tuple[Array, ...]]

    weight_decay: Nested
    decoupled_decay: bool
    max_grad_norm: float | None
    maximize: bool
    check_finite: bool

    def __init__(self, params: Nested, lr: Rate, **settings: Any) -> None:
        if type(self) is Optimizer:
            raise TypeError("Optimizer is a base class; use SGD, Momentum, RMSprop, Adam or AdamW")
        self._bind(params, "params", "grads")
        self.lr = lr
        self._slots = {}
        self._adopt(settings, 0, [0] * len(self._templates))

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self).get("_settings", ()):
            with self._exclusively():
                self._adopt({**self._settings, name: value}, self.steps, self._skipped)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = "".join(f", {name}={value!r}" for name, value in self._settings.items())
        return f"{type(self).__name__}(lr={self.lr!r}{settings})"

    def _rule_for(self, settings: Mapping[str, Any]) -> Rule:
        of_the_model = ("weight_decay", "max_grad_norm")
        return self._rule_type(**{k: v for k, v in settings.items() if k not in of_the_model})

    def _adopt(self, settings: Mapping[str, Any], steps: int, skipped: Sequence[int]) -> None:
        """Takes on settings and counts, all or none. State that is newly needed starts at 0."""
        rule = self._rule_for(settings)
        given = self._tree.flatten(_plain(settings["weight_decay"]), "weight_decay", (int, float))
        decays = list(map(check_non_negative, given, self._tree.names("weight_decay")))
        slots = {
            name: self._slots.get(name) or zeros_beside(self._current())
            for name in filter(None, rule.state_names)
        }
        state = tuple(slots[name] if name else None for name in rule.state_names)
        self._configure(rule, state, decays, settings["max_grad_norm"], steps, skipped)
        self._slots, self._settings = slots, {name: _plain(v) for name, v in settings.items()}
        vars(self).update(self._settings, weight_decay=_read_only(self._settings["weight_decay"]))

    def state_dict(self) -> State:
        """A copy of the settings, step counts and state, without the weights.

        A rate from `fastdl.schedules` is stored by its arguments. Any other function is not
        stored, and loading then leaves `lr` as it is.
        """
        with self._exclusively():
            return {
                "optimizer": self._formula_name,
                "lr": schedules.to_state(self.lr),
                "settings": copy.deepcopy(self._settings),
                "steps": self.steps,
                "skipped": self._tree.unflatten(self._skipped),
                "state": {
                    name: self._tree.unflatten([array.copy(order="K") for array in arrays])
                    for name, arrays in self._slots.items()
                },
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, settings included. If it raises, nothing changed."""
        check_keys(state, ["optimizer", "lr", "settings", "steps", "skipped", "state"])
        if state["optimizer"] != self._formula_name:
            raise ValueError(f"state is of {state['optimizer']}, not of {self._formula_name}")
        check_keys(state["settings"], self._settings, "state['settings']")
        lr = check_rate(schedules.resume(state["lr"], self.lr, name="lr", at=0), "state['lr']")
        steps = check_integer(state["steps"], "state['steps']", 0)
        skipped = [
            check_integer(count, "state['skipped']", 0)
            for count in self._tree.flatten(state["skipped"], "state['skipped']")
        ]
        if max(skipped) > steps:
            raise ValueError(f"state has {steps} steps, yet a parameter skipped {max(skipped)}")
        names = filter(None, self._rule_for(state["settings"]).state_names)
        check_keys(state["state"], names, "state['state']")
        loaded = {name: self._copies(nested, name) for name, nested in state["state"].items()}
        with self._exclusively():
            self._adopt(state["settings"], steps, skipped)
            self.lr = lr
            for name, arrays in loaded.items():
                for target, array in zip(self._slots[name], arrays, strict=True):
                    target[...] = array

    def _copies(self, nested: Nested, name: str) -> list[Array]:
        root = f"state['state'][{name!r}]"
        values = self._tree.flatten(nested, root)
        return list(map(copy_for, self._templates, values, self._tree.names(root)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return super().__reduce_ex__(2)  # The older ones cannot make a compiled base.

    def __getstate__(self) -> tuple[Nested, Rate, State, State]:
        for array, name in zip(self._current(), self._tree.names("params"), strict=True):
            if is_partial_view(array):
                raise TypeError(
                    f"{name} is a view of a tensor or of part of an array, which a copy of this "
                    "optimizer would no longer update; use state_dict() and load_state_dict()"
                )
        known = {"_slots", "_settings", *self._settings}
        others = {name: value for name, value in vars(self).items() if name not in known}
        return self.params, self.lr, self.state_dict(), others

    def __setstate__(self, pickled: tuple[Nested, Rate, State, State]) -> None:
        params, lr, state, others = pickled
        Optimizer.__init__(self, params, lr, **state["settings"])
        self.load_state_dict(state)
        vars(self).update(others)


def _plain(setting: Any) -> Any:
    """A copy in Python's own types, which any file can hold."""
    if isinstance(setting, Mapping):
        return {key: _plain(value) for key, value in setting.items()}
    if isinstance(setting, list | tuple):
        return [_plain(value) for value in setting]
    return np.asarray(setting).tolist() if hasattr(setting, "__array__") else setting


def _read_only(setting: Any) -> Any:
    """An edit inside a nested setting would go unnoticed, so only assigning the whole works."""
    if isinstance(setting, dict):
        return MappingProxyType({key: _read_only(value) for key, value in setting.items()})
    return tuple(map(_read_only, setting)) if isinstance(setting, list) else setting
