"""What all optimizers share: their settings, their state, and how they are copied."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, SupportsIndex, TypeVar

import numpy as np

from fastdl import schedules
from fastdl._core.buffers import zeros_beside
from fastdl._core.scalars import check_integer, check_non_negative, check_rate
from fastdl._core.settings import Configurable, Setting
from fastdl._core.state import Change, apply_changes, check_keys, plan_copies
from fastdl._core.types import Array, Nested, Rate, State
from fastdl.optim import containers, copy_links
from fastdl.optim._rules import Rule
from fastdl.optim._step import Stepper

AnyOptimizer = TypeVar("AnyOptimizer", bound="Optimizer")
# For each name of the state, such as Adam's "m" and "v", one array per parameter.
StateArrays = dict[str, tuple[Array, ...]]
# doctest does not find the docstring of a compiled method by itself.
__test__ = {"l2_penalty": Stepper.l2_penalty.__doc__}


def setting() -> Setting[Any]:
    """Declares a setting of an optimizer. The optimizer's `Rule` checks its value."""
    return Setting(lambda value, _: _plain(value))


class Optimizer(Stepper, Configurable):
    """The base of the optimizers, which update your own arrays in place.

    A step clips the gradients, decays the weights and updates them, in one pass over memory.
    Each setting is an attribute, and can be assigned between steps.

    Args:
        params: A float32 or float64 array, or any nesting of lists, tuples and dicts of them.
            Each step updates the arrays that the containers hold at that time.
        lr: The learning rate, or a function from the step count (from 0) to the rate.
        **settings: The settings of the subclass, and those listed as attributes here.

    Attributes:
        weight_decay: The strength λ of the decay: a number, or numbers that nest like `params`.
        decoupled_decay: Whether decay is w ← (1 - lr·λ)w, instead of g ← g + λw.
        max_grad_norm: Scales all gradients down so that their joint norm is at most this.
        maximize: Whether to climb the gradient.
        check_finite: Whether a gradient that is not finite, or whose square overflows after
            clipping, raises FloatingPointError with nothing written. It costs one read of the
            gradients, which `max_grad_norm` shares.
    """

    _rule_type: ClassVar[Callable[..., Rule]]
    # The optimizer's name in a `state_dict`. Adam and AdamW share one, so each loads the other's
    # state.
    _formula_name: ClassVar[str]

    weight_decay: Setting[Nested] = setting()
    decoupled_decay: Setting[bool] = setting()
    max_grad_norm: Setting[float | None] = setting()
    maximize: Setting[bool] = setting()
    check_finite: Setting[bool] = setting()

    def __init__(self, params: Nested, lr: Rate, **settings: Any) -> None:
        if type(self) is Optimizer:
            raise TypeError("Optimizer is a base class; use one of its subclasses, such as Adam")
        self._bind(params, "params", "grads")
        self.lr = lr
        _, changes = self._plan_settings(settings)
        apply_changes(changes)
        self._watch(containers.inner_dicts(params), [], is_checked=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(lr={self.lr!r}, {self._describe_settings()})"

    # Settings

    def _settings(self) -> State:
        """A copy of the settings, with the shared ones last as in the constructors."""
        shared = Optimizer._declared_settings
        names = [name for name in self._declared_settings if name not in shared] + list(shared)
        return {name: _plain(vars(self)[name]) for name in names}

    def _configure(self, values: Mapping[str, Any]) -> None:
        _, changes = self._plan_settings({**self._settings(), **values})
        self._apply_exclusively(changes)

    def _plan_settings(self, values: Mapping[str, Any]) -> tuple[StateArrays, list[Change]]:
        """Checks a full set of settings.

        Returns:
            The state arrays that the settings need, of which new ones start at 0, and the changes
            that put the settings into effect.
        """
        settings = self._check_settings(values)
        for_the_rule = dict(settings)
        weight_decay = for_the_rule.pop("weight_decay")
        max_grad_norm = for_the_rule.pop("max_grad_norm")
        rule = self._rule_type(**for_the_rule)
        given_decays = self._tree.flatten(weight_decay, "weight_decay", (int, float))
        decays = list(map(check_non_negative, given_decays, self._tree.names("weight_decay")))
        existing = self._state_arrays()
        arrays = {
            name: existing.get(name) or zeros_beside(self._current())
            for name in filter(None, rule.state_names)
        }
        return arrays, [
            self._plan_rule(rule, arrays, decays, max_grad_norm),
            partial(vars(self).update, settings, weight_decay=_read_only(weight_decay)),
        ]

    # State

    def state_dict(self) -> State:
        """A copy of the settings, the step counts and the state, without the weights.

        A rate from `fastdl.schedules` is stored by its arguments. A state cannot hold any other
        function, and then loads only into an optimizer whose `lr` is a function too.
        """
        steps, skipped, arrays = self._snapshot()
        return {
            "optimizer": self._formula_name,
            "lr": schedules.to_state(self.lr),
            "settings": self._settings(),
            "steps": steps,
            "skipped": self._tree.unflatten(skipped),
            "state": {name: self._tree.unflatten(copies) for name, copies in arrays.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in a state, settings included. If it raises, nothing has changed.

        Args:
            state: What `state_dict` gave, for the same formula and parameters of the same shapes.
        """
        apply_changes(self._plan_load(state))

    def _plan_load(self, state: Mapping[str, Any]) -> list[Change]:
        changes = self._plan_state(state, grad_norm=None) + self._plan_layer_repairs()
        return [partial(self._apply_exclusively, changes)]

    def _plan_state(self, state: Mapping[str, Any], grad_norm: float | None) -> list[Change]:
        check_keys(state, ["optimizer", "lr", "settings", "steps", "skipped", "state"])
        if state["optimizer"] != self._formula_name:
            raise ValueError(f"state is for {state['optimizer']}, not for {self._formula_name}")
        steps = check_integer(state["steps"], "state['steps']", 0)
        skipped = [
            check_integer(count, "state['skipped']", 0)
            for count in self._tree.flatten(state["skipped"], "state['skipped']")
        ]
        if max(skipped) > steps:
            raise ValueError(f"state has {steps} steps, yet a parameter skipped {max(skipped)}")
        lr = check_rate(schedules.resume(state["lr"], self.lr, name="lr", at=steps), "state['lr']")
        check_keys(state["settings"], self._declared_settings, "state['settings']")
        arrays, changes = self._plan_settings(state["settings"])
        check_keys(state["state"], arrays, "state['state']")
        for name, targets in arrays.items():
            root = f"state['state'][{name!r}]"
            values = self._tree.flatten(state["state"][name], root)
            changes += plan_copies(targets, values, self._tree.names(root))
        return [*changes, partial(self._set_progress, lr, steps, skipped, grad_norm)]

    # Links to the model

    def _plan_layer_repairs(self) -> list[Change]:
        if not self._watched_dicts:
            return []
        if self._has_displaced_dict():
            self._current()  # Raises if the replacement has other keys, shapes or dtypes.
        watched, changes = containers.plan_layer_repairs(self._params, self._watched_dicts)
        return [*changes, partial(self._watch, watched, self._pending_links, is_checked=True)]

    def _repair_links(self) -> None:
        """`step` calls this first if the parameters may have come apart from the model."""
        self._apply_exclusively(self._plan_layer_repairs())
        self._current()
        views = {
            link.path: view
            for link in self._pending_links
            if (view := link.replacement(self)) is not None
        }
        params, changes = containers.plan_replacements(self._params, views)
        self._apply_exclusively(
            [
                *changes,
                partial(setattr, self, "_params", params),
                partial(self._watch, self._watched_dicts, [], is_checked=True),
            ]
        )

    @property
    def params(self) -> Nested:
        """The parameters, in the same containers that the optimizer was given."""
        if self._pending_links:
            with contextlib.suppress(copy_links.BrokenLinkError):  # A step raises it again.
                self._repair_links()
        return self._params

    # Copies

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return super().__reduce_ex__(2)  # Older protocols cannot create a compiled base class.

    def __getstate__(self) -> State:
        pickled = self._to_copy()
        return pickled | {"aliases": copy_links.record_aliases(self, pickled["attributes"])}

    def __copy__(self: AnyOptimizer) -> AnyOptimizer:
        """An optimizer of the same parameters, with a state of its own."""
        copied = type(self).__new__(type(self))
        copied.__setstate__(self._to_copy() | {"aliases": []})
        return copied

    def _to_copy(self) -> State:
        if self._pending_links or self._has_displaced_dict():
            self._repair_links()
        declared = self._declared_settings
        return {
            "params": self._params,
            "lr": self.lr,
            "state": Optimizer.state_dict(self),
            "grad_norm": self.grad_norm,
            "attributes": {key: value for key, value in vars(self).items() if key not in declared},
        }

    def __setstate__(self, pickled: State | tuple[Any, ...]) -> None:
        if isinstance(pickled, tuple):  # From release 0.1.0.
            fields = dict(zip(["params", "lr", "state", "attributes"], pickled, strict=True))
            pickled = fields | {"grad_norm": None, "aliases": []}
        params, state = pickled["params"], pickled["state"]
        Optimizer.__init__(self, params, pickled["lr"], **state["settings"])
        apply_changes(self._plan_state(state, pickled["grad_norm"]))
        vars(self).update(pickled["attributes"])
        links = copy_links.pending_links(params, pickled["aliases"])
        self._watch(self._watched_dicts, links, is_checked=False)


def _plain(value: Any) -> Any:
    """A copy of a setting in Python's own types, which any file can hold."""
    if type(value) in (float, bool):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def _read_only(value: Any) -> Any:
    """An edit inside a nested setting would have no effect, so this makes such edits raise."""
    if isinstance(value, dict):
        return MappingProxyType({key: _read_only(item) for key, item in value.items()})
    return tuple(map(_read_only, value)) if isinstance(value, list) else value
