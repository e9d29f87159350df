import sys

import pytest
import torch
from accelerate import Accelerator
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import fastdl.torch
from fastdl.torch import explain
from tests.torch.layers import assert_fell_back


def outcomes(subject):
    return {entry.name: entry.reason for entry in explain(subject)}


def test_the_report_of_a_model():
    model = nn.Sequential(*(fastdl.torch.BatchNorm1d(256) for _ in range(7)))
    model.extend([nn.BatchNorm1d(256), nn.SyncBatchNorm(256), nn.LayerNorm(256)])
    model[:6](torch.randn(256, 256)).sum().backward()
    report = explain(model)
    assert str(report).splitlines() == [
        "6 of 9 BatchNorm layers last ran on fastdl's kernels.",
        "  6 on the kernels (forward and backward):",
        "    0, 1, 2, 3 and 2 more",
        "  1 not on the kernels, because the layer has not run yet, or only inside compiled code:",
        "    6",
        "  1 not on the kernels, because convert_batchnorm was not called on the layer:",
        "    7",
        "  1 not on the kernels, because the layer is a SyncBatchNorm, which convert_batchnorm "
        "leaves alone:",
        "    8",
    ]
    assert repr(report) == str(report)
    assert [entry.on_kernels for entry in report] == [True] * 6 + [False] * 3


def test_a_backward_pass_that_fell_back():
    layer = fastdl.torch.BatchNorm1d(256)
    torch.autograd.grad(layer(torch.randn(256, 256)).sum(), layer.weight, create_graph=True)
    assert "partly on the kernels (forward), because in the backward pass" in str(explain(layer))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_models():
    model = nn.Sequential(fastdl.torch.BatchNorm1d(256))
    model(torch.randn(256, 256))
    assert_fell_back(torch.jit.script(model), "compiled by TorchScript")
    assert_fell_back(torch.compile(model, backend="eager"), "compiled by torch.compile")
    model.compile(backend="eager")
    assert_fell_back(model, "compiled by torch.compile")


def test_a_model_without_batchnorm():
    assert str(explain(nn.Linear(1, 1))) == "There are no BatchNorm layers."


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="not generator"):
        explain(nn.Linear(1, 1).parameters())


def with_gradients(model):
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return model


def test_an_optimizer_reports_each_parameter_by_name():
    model = with_gradients(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False).bfloat16()))
    model[0].bias.grad = None
    optimizer = fastdl.torch.AdamW(model.named_parameters())
    assert "no step" in outcomes(optimizer)["0.weight"]
    optimizer.step()
    assert [entry.on_kernels for entry in explain(optimizer)] == [True, False, False]
    assert outcomes(optimizer)["0.bias"] == "the parameter had no gradient"
    assert "bfloat16" in outcomes(optimizer)["1.weight"]


def test_a_large_model_gives_a_short_report():
    model = with_gradients(nn.Sequential(*(nn.Linear(1, 1) for _ in range(150))))
    optimizer = fastdl.torch.SGD(model.parameters())
    optimizer.step()
    summary, heading, names = str(explain(optimizer)).splitlines()
    assert summary == "300 of 300 parameters last ran on fastdl's kernels."
    assert heading == "  300 on the kernels (step):"
    assert names.endswith("group 0 parameter 3 and 296 more")


def test_pytorchs_own_optimizer():
    report = explain(torch.optim.AdamW(nn.Linear(1, 1).parameters()))
    assert "2 not on the kernels, each because its optimizer, AdamW, is not from" in str(report)


def test_an_optimizer_wrapped_by_accelerate():
    model = with_gradients(nn.Linear(2, 2))
    optimizer = Accelerator(cpu=True).prepare(fastdl.torch.Adam(model.named_parameters()))
    optimizer.step()
    assert outcomes(optimizer) == {"weight": None, "bias": None}


def test_an_optimizer_wrapped_by_zero(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = with_gradients(nn.Linear(2, 2))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), fastdl.torch.Adam)
        optimizer.step()
    finally:
        distributed.destroy_process_group()
    assert [entry.on_kernels for entry in explain(optimizer)] == [True, True]
