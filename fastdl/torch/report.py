"""`explain`: reports what last ran on the kernels, what did not, and why."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fastdl.torch.batchnorm import is_converted, why_not_convertible
from fastdl.torch.internals import BatchNormBase, is_compiled
from fastdl.torch.records import Record, record_of

_NAMES_SHOWN = 4
# Where accelerate and ZeroRedundancyOptimizer keep the optimizer that they wrap.
_WRAPPED_OPTIMIZER_ATTRIBUTES = ("optimizer", "optim")
_SCRIPTED_LAYER_NAMES = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d")


@dataclass(frozen=True)
class Entry:
    """How one layer or parameter last ran.

    Attributes:
        name: The layer's name in the model, or the parameter's name in the optimizer.
        reason: Why something did not run on the kernels, or None if everything did.
        passes: Which of `"forward"`, `"backward"` and `"step"` ran on the kernels.
    """

    name: str
    reason: str | None
    passes: tuple[str, ...] = ()

    @property
    def on_kernels(self) -> bool:
        """Whether it has run, and all of its work ran on the kernels."""
        return self.reason is None


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. Print it, or iterate over its entries.

    Attributes:
        subject: What the entries are: `"BatchNorm layers"` or `"parameters"`.
        entries: One `Entry` for each, in the order of the model or the optimizer.
    """

    subject: str
    entries: tuple[Entry, ...]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        if not self.entries:
            return f"There are no {self.subject}."
        count = sum(entry.on_kernels for entry in self)
        lines = [f"{count} of {len(self)} {self.subject} last ran on fastdl's kernels."]
        groups = defaultdict(list)
        for entry in sorted(self, key=lambda entry: not entry.on_kernels):
            groups[entry.reason, entry.passes].append(entry.name)
        for (reason, passes), names in groups.items():
            lines += [f"  {_heading(len(names), reason, passes)}:", f"    {_abbreviate(names)}"]
        return "\n".join(lines)


def explain(model_or_optimizer: Any) -> Report:
    """Reports what last ran on fastdl's kernels, what did not, and why.

    Call it after a training step. For a model, it describes the last call of each BatchNorm layer
    and the backward pass that followed. For an optimizer, it describes each parameter in the last
    step. Parameters have names if the optimizer was built from `model.named_parameters()`.

    Args:
        model_or_optimizer: A `torch.nn.Module` or a `torch.optim.Optimizer`. An optimizer may be
            wrapped by accelerate or by `ZeroRedundancyOptimizer`.

    Returns:
        A report to print. Iterating over it gives one entry for each layer or parameter, with the
        attributes `name`, `on_kernels`, `reason` and `passes`.
    """
    if isinstance(model_or_optimizer, nn.Module):
        return Report("BatchNorm layers", tuple(_layer_entries(model_or_optimizer)))
    if isinstance(model_or_optimizer, torch.optim.Optimizer):
        return Report("parameters", tuple(_parameter_entries(_unwrap(model_or_optimizer))))
    raise TypeError(
        "explain takes a torch.nn.Module or a torch.optim.Optimizer, "
        f"not {type(model_or_optimizer).__name__}"
    )


def _layer_entries(model: Any) -> Iterator[Entry]:
    compiled = {
        inner for module in model.modules() if is_compiled(module) for inner in module.modules()
    }
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            if getattr(module, "original_name", None) not in _SCRIPTED_LAYER_NAMES:
                continue
            record = Record(reason="the layer is compiled by TorchScript")
        elif not isinstance(module, BatchNormBase):
            continue
        elif not is_converted(module):
            reason = why_not_convertible(module) or "convert_batchnorm was not called on the layer"
            record = Record(reason=reason)
        elif module in compiled:
            record = Record(reason="the layer is compiled by torch.compile")
        else:
            record = record_of(module)
        yield Entry(name or type(module).__name__, record.reason, record.passes)


def _unwrap(optimizer: Any) -> Any:
    for attribute in _WRAPPED_OPTIMIZER_ATTRIBUTES:
        inner = vars(optimizer).get(attribute)
        if isinstance(inner, torch.optim.Optimizer):
            return _unwrap(inner)
    return optimizer


def _parameter_entries(optimizer: Any) -> Iterator[Entry]:
    if not hasattr(optimizer, "_fallback_reasons"):
        reasons = {}
        otherwise = f"its optimizer, {type(optimizer).__name__}, is not from fastdl.torch"
    elif reasons := optimizer._fallback_reasons():
        otherwise = "the parameter had no gradient"
    else:
        otherwise = "no step has updated a parameter yet, or only inside compiled code"
    for group_index, group in enumerate(optimizer.param_groups):
        names = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            # ZeroRedundancyOptimizer keeps all the names, but only this process's parameters.
            if len(names) == len(group["params"]):
                name = names[index]
            else:
                name = f"group {group_index} parameter {index}"
            reason = reasons.get(param, otherwise)
            yield Entry(name, reason, passes=() if reason else ("step",))


def _heading(count: int, reason: str | None, passes: tuple[str, ...]) -> str:
    on_kernels = f"on the kernels ({' and '.join(passes)})"
    if reason is None:
        return f"{count} {on_kernels}"
    outcome = f"partly {on_kernels}" if passes else "not on the kernels"
    because = "because" if count == 1 else "each because"
    return f"{count} {outcome}, {because} {reason}"


def _abbreviate(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown
