"""The optimizers. Their constructors, parameter groups and state are PyTorch's own.

At each step, `GroupPlan` decides for each parameter whether the kernels can update it. Any other
parameter falls back to the fastest of PyTorch's implementations that gives the right result.
"""

from collections.abc import Callable, Container, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch.autograd.graph import increment_version

from fastdl._core.scalars import check_non_negative
from fastdl.optim._rules import AdamRule, RmspropRule, Rule, SgdRule
from fastdl.torch._routing import GroupPlan
from fastdl.torch.bridge import FLOATS, exchange, team, why_traced
from fastdl.torch.internals import (
    fused_adam,
    fused_adamw,
    fused_sgd,
    has_function_mode,
    is_forward_ad_active,
    is_step_observed,
    without_function_modes,
)

Group = dict[str, Any]
Closure = Callable[[], Any]


def _with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `step` as PyTorch does for hooks and the profiler, but only while they are in use.

    PyTorch's wrapper would take a fifth of a small model's step.
    """
    step_with_hooks = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (why_traced() or is_step_observed(self)):
            return step(self, *args, **kwargs)
        # If a subclass overrides `step`, PyTorch has wrapped that one, and the hooks run there.
        if getattr(type(self).step, "__code__", None) is step_with_hooks.__code__:
            return step(self, *args, **kwargs)
        return step_with_hooks(self, *args, **kwargs)

    vars(wrapper)["hooked"] = True  # Tells PyTorch not to wrap it again.
    return wrapper


class _KernelOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Replaces the `step` of the PyTorch optimizer that follows it in a class's bases."""

    _counts_steps: ClassVar[bool] = True  # Whether the state has a tensor under "step".
    param_groups: list[Group]
    # Lists of parameters, and of their reasons for falling back. PyTorch's `__getstate__` leaves
    # this out, so a copy starts from the empty default.
    _last_step: Sequence[tuple[list[Any], list[str | None]]] = ()

    def _rule(self, group: Group) -> Rule:
        """The kernels' form of the group's settings."""
        raise NotImplementedError

    def _state_slots(self, group: Group) -> dict[str, int]:
        """For each state tensor that the group needs, its key and its slot in the kernels."""
        raise NotImplementedError

    def _fused_dtypes(self, group: Group) -> Container[Any]:
        """The dtypes for which to call `_fused_step`."""
        return ()

    def _fused_step(self, group: Group, tensors: list[list[Any]]) -> None:
        """Runs PyTorch's fused kernel.

        `tensors` has a list of parameters, one of gradients, one for each state slot, and one of
        step counts, which are already advanced. A list that the group does not need is empty.
        """
        raise NotImplementedError

    def _may_use_foreach(self, group: Group) -> bool:
        """Whether to use PyTorch's foreach code, which refuses settings that are tensors."""
        settings = [*group.values(), *group.get("betas", ())]
        has_tensors = any(isinstance(setting, torch.Tensor) for setting in settings)
        return _leaves_choice_open(group) and not has_tensors

    def _fallback_reasons(self) -> dict[Any, str | None]:
        """For each parameter that the last step updated, why PyTorch's code did it, or None."""
        return {
            param: reason
            for params, reasons in self._last_step
            for param, reason in zip(params, reasons, strict=True)
        }

    @_with_step_hooks
    def step(self, closure=None):  # type: ignore[no-untyped-def]  # PyTorch's exact signature.
        """Updates the parameters that have gradients.

        Args:
            closure: A function that evaluates the model again and returns the loss.

        Returns:
            The closure's loss, or None if there is no closure.
        """
        if reason := self._why_step_falls_back():
            loss = self._pytorch_step(self.param_groups, closure)
            self._last_step = _all_falling_back(self.param_groups, reason)
            return loss
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._last_step = last_step = []
        for group in self.param_groups:
            if reason := _why_group_falls_back(group):
                self._pytorch_step([group])
                last_step += _all_falling_back([group], reason)
            else:
                plan = self._step_group(group)
                last_step.append((plan.params, plan.reasons))
        return loss

    def _why_step_falls_back(self) -> str | None:
        if reason := why_traced():
            return reason
        if is_forward_ad_active():
            return "forward-mode differentiation is active"
        if self.defaults["differentiable"]:
            return "the optimizer has differentiable=True"
        if hasattr(self, "found_inf"):
            return "a GradScaler relies on fused=True to unscale the gradients"
        return None

    def _step_group(self, group: Group) -> GroupPlan:
        rule = settings_reason = None
        try:  # This only checks the settings. PyTorch accepts more than the kernels do.
            lr = check_non_negative(group["lr"], "lr")
            weight_decay = check_non_negative(group["weight_decay"], "weight_decay")
            rule = self._rule(group)
        except (TypeError, ValueError) as refusal:
            settings_reason = f"for the kernels, {refusal}"
        if has_function_mode():  # It only sets the default device, but slows every attribute read.
            with without_function_modes():
                plan = GroupPlan(self, group, exchange, rule, settings_reason)
        else:
            plan = GroupPlan(self, group, exchange, rule, settings_reason)

        # PyTorch's default code may raise an error for a parameter. It runs first, so that after an
        # error no parameter has been updated that PyTorch's own class would have left alone.
        if plan.falls_back:
            if params := plan.default_params():
                self._pytorch_step([group | {"params": params}])
            if params := plan.foreach_params():
                self._pytorch_step([group | {"params": params, "foreach": True}])
        plan.store_new_states()
        if plan.falls_back:
            with torch.no_grad():
                plan.run_fused()
        increment_version(plan.written_tensors())
        if rule is not None:
            with team:
                plan.run_kernels(lr, weight_decay)
        return plan

    def _pytorch_step(self, groups: list[Group], closure: Closure | None = None) -> Any:
        """Runs the step of PyTorch's own class on these groups, without its hooks."""
        step = super().step.__func__
        if getattr(step, "hooked", False):
            step = step.__wrapped__
        own_groups = self.param_groups
        self.param_groups = groups
        try:
            return step(self, closure)
        finally:
            self.param_groups = own_groups

    def _new_state(self, group: Group, param: Any, keys: Sequence[str]) -> dict[str, Any]:
        """A parameter's state before its first step, as PyTorch would make it."""
        state = {}
        if self._counts_steps:
            is_wide = torch.get_default_dtype() == torch.float64 and not group.get("fused")
            dtype = torch.float64 if is_wide else torch.float32
            state["step"] = torch.zeros((), dtype=dtype, device="cpu")
        return state | {key: torch.zeros_like(param) for key in keys}


def _why_group_falls_back(group: Group) -> str | None:
    if group.get("capturable"):
        return "its group has capturable=True"
    if group["differentiable"]:
        return "its group has differentiable=True"
    return None


def _all_falling_back(groups: list[Group], reason: str) -> list[tuple[list[Any], list[str | None]]]:
    """A value for `_last_step`."""
    with without_function_modes():  # A mode must see only what PyTorch's own step does.
        params = [param for group in groups for param in group["params"] if param.grad is not None]
    return [(params, [reason] * len(params))]


def _leaves_choice_open(group: Group) -> bool:
    """Whether the user has not chosen one of PyTorch's implementations."""
    return group["foreach"] is None and group.get("fused") is None


def _may_use_fused(group: Group) -> bool:
    return bool(group["fused"]) or _leaves_choice_open(group)


class SGD(_KernelOptimizer, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD` on fastdl's kernels, with the same arguments and state."""

    _counts_steps = False

    def _rule(self, group: Group) -> Rule:
        return SgdRule(
            momentum=group["momentum"],
            dampening=group["dampening"],
            nesterov=bool(group["nesterov"]),
            lr_in_velocity=False,
            decoupled_decay=False,
            maximize=bool(group["maximize"]),
            check_finite=False,
        )

    def _state_slots(self, group: Group) -> dict[str, int]:
        return {"momentum_buffer": 0} if group["momentum"] != 0 else {}

    def _may_use_foreach(self, group: Group) -> bool:
        # With Nesterov momentum, the foreach code overwrites the gradients.
        return not group["nesterov"] and super()._may_use_foreach(group)

    def _fused_dtypes(self, group: Group) -> Container[Any]:
        # On the CPU, PyTorch 2.13's fused SGD gives wrong results in bfloat16 and float16.
        return FLOATS if _may_use_fused(group) else ()

    def _fused_step(self, group: Group, tensors: list[list[Any]]) -> None:
        params, grads, momentum_buffers, *_ = tensors
        fused_sgd(
            params,
            grads,
            momentum_buffers,
            is_first_step=False,
            lr=float(group["lr"]),
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=bool(group["nesterov"]),
            weight_decay=float(group["weight_decay"]),
            maximize=bool(group["maximize"]),
        )


class RMSprop(_KernelOptimizer, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop` on fastdl's kernels, with the same arguments and state."""

    def _rule(self, group: Group) -> Rule:
        return RmspropRule(
            beta=group["alpha"],
            eps=group["eps"],
            eps_inside_root=False,
            centered=bool(group["centered"]),
            momentum=group["momentum"],
            lr_in_velocity=False,
            decoupled_decay=False,
            maximize=bool(group["maximize"]),
            check_finite=False,
        )

    def _state_slots(self, group: Group) -> dict[str, int]:
        slots = {"square_avg": 0}
        if group["momentum"] > 0:
            slots["momentum_buffer"] = 2
        if group["centered"]:
            slots["grad_avg"] = 1
        return slots


class Adam(_KernelOptimizer, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam` on fastdl's kernels, with the same arguments and state."""

    def _rule(self, group: Group) -> Rule:
        beta1, beta2 = group["betas"]
        return AdamRule(
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"],
            amsgrad=bool(group["amsgrad"]),
            eps_before_correction=False,
            decoupled_decay=bool(group["decoupled_weight_decay"]),
            maximize=bool(group["maximize"]),
            check_finite=False,
        )

    def _state_slots(self, group: Group) -> dict[str, int]:
        slots = {"exp_avg": 0, "exp_avg_sq": 1}
        if group["amsgrad"]:
            slots["max_exp_avg_sq"] = 2
        return slots

    def _fused_dtypes(self, group: Group) -> Container[Any]:
        return (torch.bfloat16, torch.float16, *FLOATS) if _may_use_fused(group) else ()

    def _fused_step(self, group: Group, tensors: list[list[Any]]) -> None:
        beta1, beta2 = group["betas"]
        kernel = fused_adamw if group["decoupled_weight_decay"] else fused_adam
        kernel(
            *tensors,
            lr=float(group["lr"]),
            beta1=float(beta1),
            beta2=float(beta2),
            eps=float(group["eps"]),
            amsgrad=bool(group["amsgrad"]),
            weight_decay=float(group["weight_decay"]),
            maximize=bool(group["maximize"]),
        )


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW` on fastdl's kernels, with the same arguments and state."""
