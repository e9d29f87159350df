"""PyTorch's tools, and other libraries', treat a converted layer as they treat PyTorch's."""

import contextlib
import copy

import pytest
import torch
from opacus.validators import ModuleValidator
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.autograd import forward_ad
from torch.fx.experimental import optimization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdl.torch
from tests.torch.layers import (
    assert_fell_back,
    assert_on_kernels,
    both_passes,
    images,
    layer_pair,
    with_converted_copy,
)

# PyTorch has deprecated several of these tools.
pytestmark = [
    pytest.mark.usefixtures("_kernels_at_any_size"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def convolution_pair(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(6, 4, 1), nn.BatchNorm2d(4, **options), nn.ReLU())
    model(images(torch.float32))
    return with_converted_copy(model)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def checkpointed(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def exported(layer, x, **options):
    return torch.export.export(nn.Sequential(layer), (x.detach() + 1,), **options).module()(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        pytest.param(lambda layer, x: layer(x).relu_(), None, id="in place"),
        pytest.param(checkpointed, None, id="checkpoint"),
        pytest.param(lambda f, x: torch.fx.symbolic_trace(nn.Sequential(f))(x), None, id="fx"),
        pytest.param(lambda layer, x: compiled(layer)(x), "compiled", id="compile"),
        pytest.param(
            lambda layer, x: compiled(checkpointed)(layer.eval(), x),
            "compiled",
            id="compile a checkpoint",
        ),
        pytest.param(lambda layer, x: exported(layer, x), "compiled", id="export"),
        pytest.param(lambda f, x: exported(f, x, strict=True), "compiled", id="strict export"),
        pytest.param(
            lambda layer, x: torch.jit.trace(layer, x + 1, check_trace=False)(x),
            "torch.jit.trace",
            id="trace",
        ),
        pytest.param(lambda layer, x: torch.jit.script(layer)(x), "compiled", id="script"),
        pytest.param(lambda f, x: torch.vmap(f.eval())(x[None])[0], "torch.func", id="vmap"),
    ],
)
def test_results_match_pytorchs(call, reason, training):
    pair = layer_pair()
    assert_close(*(both_passes(layer.train(training), images(), call) for layer in pair))
    if reason:
        assert_fell_back(pair[0], reason)
    else:
        assert_on_kernels(pair[0])


def test_forward_mode_differentiation():
    pair = layer_pair()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(images(), images().sin())
        assert_close(*(forward_ad.unpack_dual(layer(x)).tangent for layer in pair))
    assert_fell_back(pair[0], "forward-mode")


def test_functional_call():
    pair, weights = layer_pair(), {"weight": torch.arange(6.0).double()}
    assert_close(*(torch.func.functional_call(layer, weights, images()) for layer in pair))
    assert_on_kernels(pair[0], passes=("forward",))


def test_equal_blocks_share_one_compiled_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for seed in range(3):
        ours, theirs = (nn.Sequential(layer, nn.Tanh()) for layer in layer_pair())
        for block in (ours, theirs):
            nn.init.constant_(block[0].weight, seed)
        assert_close(both_passes(theirs, images()), both_passes(ours, images(), call_with(backend)))
    assert len(graphs) == 1


def call_with(backend):
    return lambda model, x: compiled(model, backend)(x)


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_same_program(strict):
    x = images(torch.float32)
    ours, theirs = (torch.export.export(model, (x,), strict=strict) for model in convolution_pair())
    assert ours.graph_module.code == theirs.graph_module.code
    assert str(ours.graph_signature) == str(theirs.graph_signature)


def test_symbolic_tracing_gains_no_guard_on_the_size():
    layer = fastdl.torch.BatchNorm1d(8, affine=False, track_running_stats=False)
    assert not make_fx(layer, tracing_mode="symbolic")(torch.randn(5, 8)).shape_env.guards
    assert_fell_back(layer, "TorchDispatchMode")


def test_a_hook_runs_once_under_fx():
    pair = [nn.Sequential(layer) for layer in layer_pair()]
    for model in pair:
        model[0].register_forward_hook(lambda layer, inputs, y: y * 2)
    assert_close(torch.fx.symbolic_trace(pair[0])(images()), pair[1](images()))
    assert_on_kernels(pair[0], passes=("forward",))


class Subclass(fastdl.torch.BatchNorm2d):
    pass


@pytest.mark.parametrize("kind", [fastdl.torch.BatchNorm2d, Subclass])
def test_scripting_leaves_the_model_alone(kind):
    layer = kind(6, dtype=torch.float64)
    model = nn.Sequential(layer)
    scripted = torch.jit.script(model)
    assert model[0] is layer
    assert_close(scripted(images()), model(images()))
    assert_on_kernels(model, passes=("forward",))


def fuse_for_training(model):
    fused = quantization.fuse_modules_qat(model, [["0", "1", "2"]])
    fused.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(fused)


def prepare_fx(model):
    mapping = quantization.get_default_qconfig_mapping()
    return quantize_fx.prepare_fx(model.eval(), mapping, (images(torch.float32),))


def updated_statistics(model):
    torch.optim.swa_utils.update_bn([images(torch.float32), 2 * images(torch.float32)], model)
    return model


@pytest.mark.filterwarnings("ignore:Please use quant_min")
@pytest.mark.parametrize(
    "tool",
    [
        pytest.param(lambda m: quantization.fuse_modules(m.eval(), ["0", "1"]), id="fuse_modules"),
        fuse_for_training,
        prepare_fx,
        pytest.param(lambda model: optimization.fuse(model.eval()), id="fx fuse"),
        ModuleValidator.fix,
        nn.SyncBatchNorm.convert_sync_batchnorm,
        updated_statistics,
    ],
)
def test_tools_that_look_for_pytorchs_class(tool):
    ours, theirs = (tool(model).eval() for model in convolution_pair())
    assert repr(ours) == repr(theirs)
    assert_close(ours(images(torch.float32)), theirs(images(torch.float32)))


@pytest.mark.parametrize("track", [True, False])
def test_opacus_refuses_the_layer(track):
    pair = convolution_pair(track_running_stats=track)
    ours, theirs = (ModuleValidator.validate(model) for model in pair)
    assert theirs
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize(
    "options", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("counted_pass", ["forward", "backward"])
def test_checkpoint_with_a_dispatch_mode_around_one_pass(counted_pass, training, options):
    def mode(name):
        return FlopCounterMode(display=False) if name == counted_pass else contextlib.nullcontext()

    pair, results = layer_pair(**options), []
    for layer in pair:
        x = images().requires_grad_()
        with mode("forward"):
            loss = checkpoint(
                nn.Sequential(layer.train(training), nn.Tanh()), x, use_reentrant=False
            ).sum()
        with mode("backward"):
            loss.backward()
        results.append([x.grad, [param.grad for param in layer.parameters()], layer.state_dict()])
    assert_close(*results)
    if counted_pass == "backward":
        assert_fell_back(pair[0], "TorchDispatchMode", passes=("forward",))
    else:
        assert_on_kernels(pair[0], passes=("forward",))


def test_hooks_may_store_the_saved_input_with_less_precision():
    pair = layer_pair()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.float, torch.Tensor.double):
        assert_close(*(both_passes(layer, images()) for layer in pair), rtol=1e-6, atol=1e-6)
    assert_on_kernels(pair[0])


class CallLog(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **kwargs or {})


def test_a_function_mode_sees_the_calls_that_pytorchs_layer_makes():
    pair, logs, x = layer_pair(), (CallLog(), CallLog()), images()
    for layer, log in zip(pair, logs, strict=True):
        with torch.device("cpu"), log:
            layer(x)
    assert logs[0].calls == logs[1].calls
    assert_fell_back(pair[0], "TorchFunctionMode")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_default_device_keeps_the_kernels(device):
    pair, x = layer_pair(), images().requires_grad_()
    with torch.device(device):
        assert_close(*(torch.autograd.grad(checkpointed(f, x).sin().sum(), x) for f in pair))
    assert_on_kernels(pair[0])


def test_a_tensor_subclass_keeps_its_class():
    class Marked(torch.Tensor):
        pass

    layer = layer_pair()[0]
    assert type(layer(images().as_subclass(Marked))) is Marked
    assert_fell_back(layer, "the input is a Marked")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype):
    pair = layer_pair(dtype=torch.float32)
    with torch.autocast("cpu"):
        assert_close(*(both_passes(layer, images(dtype)) for layer in pair))
    if dtype == torch.float32:
        assert_on_kernels(pair[0])
    else:
        assert_fell_back(pair[0], "bfloat16")


def test_averaged_model():
    ours, theirs = (torch.optim.swa_utils.AveragedModel(model) for model in convolution_pair())
    x = images(torch.float32)
    assert_close(*(updated_statistics(copy.copy(model)).eval()(x) for model in (ours, theirs)))
    assert_on_kernels(ours, passes=("forward",))
