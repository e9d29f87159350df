"""The optimizers. Their constructors, parameter groups and state are PyTorch's own."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.dlpack import to_dlpack

from fastdl._kernels.rules import AdamRule, RmspropRule, Rule, SgdRule
from fastdl._kernels.tensors import step_all
from fastdl.torch.bridge import PLAIN_TYPES, is_plain, is_traced, team

Group = dict[str, Any]
# The kernels, or PyTorch's export of a tensor, refused. Nothing has been written.
_REFUSALS = (TypeError, ValueError, BufferError, RuntimeError)


class _OnKernels(torch.optim.Optimizer):  # type: ignore[misc]
    # PyTorch's names for the rule's three state arrays.
    _keys: ClassVar[tuple[str, ...]]
    _counts_steps: ClassVar[bool] = True
    param_groups: list[Group]

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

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
        if is_traced() or self.defaults["differentiable"] or hasattr(self, "found_inf"):
            return self._pytorchs_step(self.param_groups, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        left = []
        for group in self.param_groups:
            params = group["params"]
            if not self._try_step(group, params):
                plain = [p for p in params if is_plain(p) and is_plain(p.grad)]
                done = (
                    set(plain) if len(plain) < len(params) and self._try_step(group, plain) else ()
                )
                left.append(group | {"params": [p for p in params if p not in done]})
        if left:
            self._pytorchs_step(left, None)
        return loss

    def _pytorchs_step(self, groups: list[Group], closure: Callable[[], Any] | None) -> Any:
        step = super().step.__func__
        # PyTorch wraps each class's step to run the hooks, and our own wrapper has run them.
        step = step.__wrapped__ if getattr(step, "hooked", False) else step
        own, self.param_groups = self.param_groups, groups
        try:
            return step(self, closure)
        finally:
            self.param_groups = own

    def _try_step(self, group: Group, params: list[Any]) -> bool:
        """Steps all of `params` or none. All is read afresh, since anything may be replaced."""
        if group.get("capturable") or group["differentiable"]:
            return False
        entries, new_states, states = [], [], self.state
        try:
            rule = self._rule(group)
            keys = [key for key, name in zip(self._keys, rule.state_names, strict=False) if name]
            for param in params:
                if (grad := param.grad) is None:
                    continue
                if type(param) not in PLAIN_TYPES or type(grad) not in PLAIN_TYPES or grad.is_neg():
                    return False
                state = states.get(param) or {}
                if is_new := (not state or (bool(keys) and state.get(keys[0]) is None)):
                    if not is_plain(param):
                        return False
                    state = self._new_state(param, keys)
                    new_states.append((param, state))
                step = state["step"] if self._counts_steps else 1 if is_new else 2
                if self._counts_steps and type(step) is int:
                    return False
                entries.append((param, grad, step, *map(state.get, keys)))
            with team:
                step_all(rule, entries, to_dlpack, group["lr"], group["weight_decay"])
        except _REFUSALS:
            return False
        for param, state in new_states:
            if state:
                states[param].update(state)
        torch.autograd.graph.increment_version([entry[0] for entry in entries])
        return True

    def _new_state(self, param: Any, keys: list[str]) -> dict[str, Any]:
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
