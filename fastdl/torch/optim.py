"""The optimizers. Their constructors, parameter groups and state are PyTorch's own."""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from operator import attrgetter, itemgetter
from types import NoneType
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fastdl.optim._rules import AdamRule, RmspropRule, Rule, SgdRule
from fastdl.optim._tensors import step_all
from fastdl.torch.bridge import PLAIN_TYPES, exchange, is_plain, is_traced, team

Group = dict[str, Any]
# The kernels, or PyTorch's export of a tensor, refused. Nothing has been written.
_REFUSALS = (TypeError, ValueError, KeyError, BufferError, RuntimeError)
_grad_of = attrgetter("grad")


class _OnKernels(torch.optim.Optimizer):  # type: ignore[misc]
    # PyTorch's names for the rule's three state arrays.
    _keys: ClassVar[tuple[str, ...]]
    _counts_steps: ClassVar[bool] = True
    param_groups: list[Group]
    # Parameters, and why they fell back. PyTorch's `__getstate__` leaves it out of copies.
    _last_step: Sequence[tuple[list[Any], str | None]] = ()

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _fallback_reasons(self) -> dict[Any, str | None]:
        """For each parameter that the last step updated, why PyTorch's code did it, or None."""
        return {param: reason for params, reason in self._last_step for param in params}

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Updates the parameters that have gradients, and returns the closure's loss if given."""
        # PyTorch's wrapper for hooks and the profiler takes a fifth of a small model's step.
        observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        if not observed or type(self).step is not _OnKernels.step:  # A subclass's is wrapped.
            return self._step(*args, **kwargs)
        return self.profile_hook_step(_OnKernels._step)(self, *args, **kwargs)

    vars(step)["hooked"] = True  # Tells PyTorch not to wrap it.

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._last_step = []
        if is_traced() or self.defaults["differentiable"] or hasattr(self, "found_inf"):
            return self._pytorchs_step(self.param_groups, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            if not self._try_step(group, group["params"]):
                self._step_in_parts(group)
        return loss

    def _step_in_parts(self, group: Group) -> None:
        """PyTorch's part comes first, so that nothing has moved if it refuses a gradient."""
        plain = {p for p in group["params"] if is_plain(p) and is_plain(p.grad)}
        others = [p for p in group["params"] if p not in plain]
        if others:
            self._pytorchs_step([group | {"params": others}], None)
        params = [p for p in group["params"] if p in plain]
        if not others or not self._try_step(group, params):
            self._pytorchs_step([group | {"params": params}], None)

    def _pytorchs_step(self, groups: list[Group], closure: Callable[[], Any] | None) -> Any:
        step = super().step.__func__
        # PyTorch wraps each class's step to run the hooks, and our own wrapper has run them.
        step = step.__wrapped__ if getattr(step, "hooked", False) else step
        own, self.param_groups = self.param_groups, groups
        try:
            loss = step(self, closure)
            updated = [p for group in groups for p in group["params"] if p.grad is not None]
            self._last_step = [*self._last_step, (updated, "the kernels cannot take it")]
            return loss
        finally:
            self.param_groups = own

    def _try_step(self, group: Group, params: list[Any]) -> bool:
        """Steps all of `params` or none. All is read afresh, since anything may be replaced.

        After a backward pass none of these objects is in cache, and `map` overlaps their misses.
        """
        if group.get("capturable") or group["differentiable"]:
            return False
        grads = list(map(_grad_of, params))
        kinds = {*map(type, params), *map(type, grads)}
        if NoneType in kinds:
            return self._try_step(group, [p for p in params if p.grad is not None])
        if not kinds.issubset(PLAIN_TYPES):
            return False
        try:
            self._step_on_kernels(group, params, grads)
        except _REFUSALS:
            return False
        torch.autograd.graph.increment_version(params)
        self._last_step = [*self._last_step, (params, None)]
        return True

    def _step_on_kernels(self, group: Group, params: list[Any], grads: list[Any]) -> None:
        rule = self._rule(group)
        slots = [name and key for name, key in zip_longest(rule.state_names, self._keys)]
        keys, fresh = [key for key in slots if key], {}
        states = list(map(self.state.get, params)) if keys else []
        for k, state in enumerate(states):
            if not state or (not self._counts_steps and state.get(keys[0]) is None):
                states[k] = fresh[k] = self._new_state(params[k], keys)
        held = [list(map(itemgetter(key), states)) if key else None for key in slots]
        if any(map(torch.Tensor.is_neg, chain(params, grads, *filter(None, held)))):
            raise TypeError("a tensor's values are the negatives of its memory")
        if self._counts_steps:
            steps = list(map(itemgetter("step"), states))
        else:  # Only the first step differs from the others.
            steps = [1 if k in fresh else 2 for k in range(len(params))]
        with team:
            step_all(
                rule, exchange, (params, grads, *held), steps, self._counts_steps,
                group["lr"], group["weight_decay"],
            )  # fmt: skip
        for k, state in fresh.items():
            self.state[params[k]].update(state)

    def _new_state(self, param: Any, keys: list[str]) -> dict[str, Any]:
        if not is_plain(param):
            raise TypeError("the state of this parameter is for PyTorch to make")
        wide = torch.get_default_dtype() == torch.float64
        dtype = torch.float64 if wide else torch.float32
        state = {"step": torch.zeros((), dtype=dtype, device="cpu")} if self._counts_steps else {}
        return state | {key: torch.zeros_like(param) for key in keys}


class SGD(_OnKernels, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD`, in one pass over memory."""

    _keys, _counts_steps = ("momentum_buffer",), False

    def _rule(self, group: Group) -> Rule:
        return SgdRule(
            group["momentum"], group["dampening"], group["nesterov"],
            False, False, group["maximize"], False,
        )  # fmt: skip


class RMSprop(_OnKernels, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop`, in one pass over memory."""

    _keys = ("square_avg", "grad_avg", "momentum_buffer")

    def _rule(self, group: Group) -> Rule:
        return RmspropRule(
            group["alpha"], group["eps"], False, group["centered"], group["momentum"],
            False, False, group["maximize"], False,
        )  # fmt: skip


class Adam(_OnKernels, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam`, in one pass over memory."""

    _keys = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

    def _rule(self, group: Group) -> Rule:
        beta1, beta2 = group["betas"]
        return AdamRule(
            beta1, beta2, group["eps"], group["amsgrad"],
            False, group["decoupled_weight_decay"], group["maximize"], False,
        )  # fmt: skip


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, in one pass over memory."""
