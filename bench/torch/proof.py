"""Checks that a row times what it claims to. An unnoticed fallback would time PyTorch twice."""

from typing import Any

# Part of the reason that `explain` gives for a layer whose input is too small to gain.
TOO_SMALL = "fewer than"


def _explain(subject: Any) -> Any:
    """fastdl's report, or None in a baseline that is older than `explain`."""
    import fastdl.torch

    return fastdl.torch.explain(subject) if hasattr(fastdl.torch, "explain") else None


def check_optimizer(optimizer: Any) -> None:
    """The float32 and float64 parameters must have run on the kernels, and no others."""
    import torch

    report = _explain(optimizer)
    if report is None:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    expected = [param.dtype in (torch.float32, torch.float64) for param in params]
    if [entry.on_kernels for entry in report] != expected:
        raise RuntimeError(f"{sum(expected)} parameters should be on the kernels, but {report}")


def check_layers(model: Any) -> None:
    """Each BatchNorm layer that is large enough to gain must have run on the kernels."""
    report = _explain(model)
    if report is None:
        return
    if not all(entry.on_kernels or TOO_SMALL in entry.reason for entry in report):
        raise RuntimeError(f"every large layer should be on the kernels, but {report}")
