import copy
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastdl.torch

LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@pytest.fixture(autouse=True)
def _kernels_at_any_size(monkeypatch):
    monkeypatch.setattr("fastdl.torch.batchnorm.MIN_VALUES", 1)


def twins(ndim=4, dtype=torch.float64, **options):
    torch.manual_seed(0)
    theirs = getattr(nn, f"BatchNorm{max(ndim - 2, 1)}d")(6, dtype=dtype, **options)
    for param in theirs.parameters():
        nn.init.normal_(param)
    return fastdl.torch.convert_batchnorm(copy.deepcopy(theirs)), theirs


def both_passes(layer, x, call=lambda layer, x: layer(x)):
    x = x.detach().requires_grad_()
    y = call(layer, x)
    dy = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype).sin()
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], dy), layer.state_dict()]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-4)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"affine": False, "eps": 0.1},
        {"bias": False},
        {"track_running_stats": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
@pytest.mark.parametrize("shape", [(9, 6), (3, 6, 5), (8, 6, 30, 31), (2, 6, 2, 3, 4)], ids=str)
def test_matches_pytorch(shape, last, options, dtype, tolerance):
    pair = twins(len(shape), dtype, **options)
    for training in (True, True, False):
        x = torch.randn(shape, dtype=dtype) * 2 + 1
        x = x.to(memory_format=LAST[len(shape)]) if last and len(shape) in LAST else x
        ours, theirs = (both_passes(layer.train(training), x) for layer in pair)
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        assert ours[0].stride() == theirs[0].stride()
        assert "Normalize" in ours[0].grad_fn.name()


@pytest.mark.parametrize("training", [True, False])
def test_a_second_derivative(training):
    layer = twins()[0].train(training)
    layer.momentum = 0
    x = torch.randn(3, 6, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, _: layer(x), (x, layer.weight))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x[:0],
        lambda x: x.bfloat16(),
        lambda x: x.index_fill(1, torch.tensor([2]), torch.nan),
    ],
    ids=["transposed", "empty", "bfloat16", "NaN"],
)
def test_odd_inputs_give_pytorchs_results(change):
    x = change(torch.randn(4, 6, 3, 5))
    ours, theirs = (both_passes(layer, x) for layer in twins(dtype=torch.float32))
    assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert ours[0].stride() == theirs[0].stride()


@pytest.mark.parametrize("shape", [(1, 6, 1, 1), (4, 5, 2, 2), (4, 6)])
def test_bad_inputs_raise_pytorchs_errors(shape):
    messages = []
    for layer in twins():
        with pytest.raises((ValueError, RuntimeError)) as raised:
            layer(torch.ones(shape, dtype=torch.float64))
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: layer(x).relu_(),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: torch.compile(layer, backend="eager", fullgraph=True)(x),
        lambda layer, x: torch.jit.trace(layer.eval(), x + 1)(x),
        lambda layer, x: torch.jit.script(nn.Sequential(layer))(x),
        lambda layer, x: torch.fx.symbolic_trace(nn.Sequential(layer))(x),
        lambda layer, x: layer(x).sgn(),
        lambda layer, x: torch.vmap(layer.eval())(x[None])[0],
        lambda layer, x: torch.export.export(layer.eval(), (x + 1,)).module()(x),
    ],
    ids=[
        "in place",
        "checkpoint",
        "compile",
        "trace",
        "script",
        "fx",
        "symbolic zero",
        "vmap",
        "export",
    ],
)
def test_pytorchs_tools(call):
    x = torch.randn(4, 6, 3, 5, dtype=torch.float64)
    assert_close(*(both_passes(layer, x, call) for layer in twins()))


def test_changing_the_input_before_backward_is_caught():
    x = torch.randn(4, 6, dtype=torch.float64)
    y = twins(2)[0](x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_input_is_freed_with_backward():
    x = torch.randn(4, 6, dtype=torch.float64)
    loss, memory = twins(2)[0](x).sum(), weakref.ref(x.untyped_storage())
    loss.backward()
    del x
    assert memory() is None


def test_converting_keeps_the_objects_and_spares_sync_batchnorm():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2)), nn.SyncBatchNorm(2), nn.BatchNorm3d(2))
    before = list(model.state_dict(keep_vars=True).values())
    assert fastdl.torch.convert_batchnorm(model) is model
    kinds = [fastdl.torch.BatchNorm1d, nn.SyncBatchNorm, fastdl.torch.BatchNorm3d]
    assert [type(layer) for layer in (model[0][0], *model[1:])] == kinds
    assert list(map(id, model.state_dict(keep_vars=True).values())) == list(map(id, before))


def test_pytorchs_threads_do_not_change_a_bit():
    x, threads, results = torch.randn(64, 6, 50, 50), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(both_passes(twins(dtype=torch.float32)[0], x))
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_without_autograd(training):
    x, pair = torch.randn(4, 6, 3, 5, dtype=torch.float64), twins()
    with torch.inference_mode():
        assert_close(*([layer.train(training)(x), layer.state_dict()] for layer in pair))


def test_a_batch_of_gradients():
    x, jacobian = torch.randn(4, 6, dtype=torch.float64), torch.autograd.functional.jacobian
    assert_close(*(jacobian(layer, x, vectorize=True) for layer in twins(2)))


def test_unaligned_tensors_are_left_to_pytorch():
    aligned, memory = torch.randn(256, 256, requires_grad=True), bytearray(4 * 256 * 256 + 1)
    odd = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(256, 256).normal_()
    ours, theirs = (
        [layer(odd), torch.autograd.grad(layer(aligned), aligned, odd)]
        for layer in (fastdl.torch.BatchNorm1d(256), torch.nn.BatchNorm1d(256))
    )
    torch.testing.assert_close(ours, theirs)


def test_symbolic_tracing_gains_no_guard_on_the_size():
    layer = fastdl.torch.BatchNorm1d(8, affine=False, track_running_stats=False)
    assert not make_fx(layer, tracing_mode="symbolic")(torch.randn(5, 8)).shape_env.guards
