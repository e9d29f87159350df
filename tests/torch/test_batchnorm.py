"""The layers give PyTorch's results, on the kernels wherever those apply."""

import itertools
import random
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastdl.torch
from tests.torch.layers import assert_fell_back, assert_on_kernels, both_passes, images, layer_pair

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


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
    layer, exact_layer = layer_pair(len(shape), dtype, **options)
    exact_layer.double()  # On one thread, PyTorch's float32 sums miss the tolerance.
    for training in (True, True, False):
        x = torch.randn(shape, dtype=dtype) * 2 + 1
        if last and len(shape) in CHANNELS_LAST:
            x = x.to(memory_format=CHANNELS_LAST[len(shape)])
        ours = both_passes(layer.train(training), x)
        theirs = both_passes(exact_layer.train(training), x.double())
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=False)
        assert (ours[0].dtype, ours[0].stride()) == (dtype, theirs[0].stride())
        assert_on_kernels(layer)


@pytest.mark.parametrize("min_values", [1, 1000], ids=["on the kernels", "too small"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"momentum": None},
        {"track_running_stats": False},
        {"num_batches_tracked": None, "momentum": None},
        {"running_mean": None, "running_var": None},
    ],
    ids=str,
)
def test_attributes_changed_after_converting(changes, training, min_values, monkeypatch):
    monkeypatch.setattr("fastdl.torch.batchnorm.MIN_VALUES", min_values)
    pair = layer_pair()
    for layer, (name, value) in itertools.product(pair, changes.items()):
        setattr(layer, name, value)
    for scale in (1, 2):
        assert_close(*(both_passes(layer.train(training), images() * scale) for layer in pair))
    if min_values == 1:
        assert_on_kernels(pair[0])
    else:
        assert_fell_back(pair[0], "the input has fewer than")


def dense_layouts(shape):
    """A contiguous or channels-last tensor for each order of the axes in memory that gives one."""
    tensors = {}
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, dtype=torch.float64)
        layout = CHANNELS_LAST.get(len(shape), torch.contiguous_format)
        if x.is_contiguous() or x.is_contiguous(memory_format=layout):
            tensors[x.stride()] = x.normal_()
    return list(tensors.values())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ndim", [2, 3, 4, 5])
def test_dimensions_of_size_one_get_pytorchs_strides(ndim, training):
    for shape in itertools.product([1, 2], repeat=ndim):
        if training and torch.Size(shape).numel() == shape[1]:
            continue
        pair = [layer.train(training) for layer in layer_pair(ndim, channels=shape[1])]
        layouts = dense_layouts(shape)
        gradients = [*layouts, torch.ones((), dtype=torch.float64).expand(shape)]
        cases = list(itertools.product(layouts, gradients))
        for x, dy in random.Random(0).sample(cases, min(len(cases), 100)):
            x = x.detach().requires_grad_()
            outputs = [layer(x) for layer in pair]
            assert outputs[0].stride() == outputs[1].stride()
            assert torch.allclose(*outputs)
            ours, theirs = (torch.autograd.grad(y, x, dy)[0] for y in outputs)
            assert ours.stride() == theirs.stride()
            # PyTorch's values are wrong for some of these layouts, but right for the plainest.
            plain_x, plain_dy = (each.flatten().view(shape) for each in (x, dy.contiguous()))
            assert torch.allclose(ours, torch.autograd.grad(pair[1](plain_x), x, plain_dy)[0])
            assert_on_kernels(pair[0])
            outputs[0].relu_()  # Autograd would refuse this for a view.


@pytest.mark.parametrize("training", [True, False])
def test_a_second_derivative(training):
    layer = layer_pair(momentum=0)[0].train(training)
    x = torch.randn(3, 6, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, _: layer(x), (x, layer.weight))
    torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    assert_fell_back(layer, "create_graph=True", passes=("forward",))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x.transpose(2, 3), "neither contiguous nor channels-last"),
        (lambda x: x[:0], "fewer than"),
        (lambda x: x.bfloat16(), "the input has dtype torch.bfloat16"),
        (torch._neg_view, "the input is a negated view"),
    ],
    ids=["transposed", "empty", "bfloat16", "negated"],
)
def test_other_inputs_are_left_to_pytorch(change, reason):
    pair = layer_pair(dtype=torch.float32)
    ours, theirs = (both_passes(layer, change(images(torch.float32))) for layer in pair)
    assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    assert_fell_back(pair[0], reason)


def test_nan_spreads_as_in_pytorch():
    x = images().index_fill(1, torch.tensor([2]), torch.nan)
    pair = layer_pair()
    assert_close(*(both_passes(layer, x) for layer in pair), equal_nan=True)
    assert_on_kernels(pair[0])


def test_a_variance_that_overflows_is_left_to_pytorch():
    pair = layer_pair()
    assert_close(*(both_passes(layer, images() * 1e200) for layer in pair), equal_nan=True)
    assert_fell_back(pair[0], "overflows")


def test_a_negative_running_variance_is_left_to_pytorch():
    pair = layer_pair()
    for layer in pair:
        layer.running_var[3] = -1
    assert_close(*(both_passes(layer.eval(), images()) for layer in pair), equal_nan=True)
    assert_fell_back(pair[0], "negative")


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ((1, 6, 1, 1), {}),
        ((4, 5, 2, 2), {}),
        ((4, 6), {}),
        ((4, 6, 2, 2), {"eps": 0}),
        ((4, 6, 2, 2), {"momentum": "0.1"}),
        ((4, 6, 2, 2), {"running_var": None}),
        ((4, 6, 2, 2), {"running_var": torch.ones(6)}),
        ((4, 6, 2, 2), {"running_var": torch.ones(6, dtype=torch.float64, requires_grad=True)}),
    ],
)
def test_mistakes_raise_pytorchs_errors(shape, changes):
    errors = []
    for layer in layer_pair():
        for name, value in changes.items():
            setattr(layer, name, value)
        with pytest.raises((ValueError, RuntimeError, TypeError)) as raised:
            layer(torch.ones(shape, dtype=torch.float64))
        errors.append(repr(raised.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("changed", ["input", "weight", "running_mean"])
def test_changing_a_tensor_before_backward_is_caught(changed):
    for layer in reversed(layer_pair()):
        x = images()
        y = layer(x)
        (x if changed == "input" else getattr(layer, changed)).detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    assert_on_kernels(layer, passes=("forward",))


def test_version_counters_move_as_in_pytorch():
    pair, versions = layer_pair(), []
    for layer in pair:
        before = [buffer._version for buffer in layer.buffers()]
        (layer(images()) + layer(images())).sum().backward()
        after = [buffer._version for buffer in layer.buffers()]
        versions.append(torch.tensor(after) - torch.tensor(before))
    assert_close(*versions)
    assert_on_kernels(pair[0])


def test_the_input_is_freed_by_backward():
    layer, x = layer_pair()[0], images()
    memory = weakref.ref(x.untyped_storage())
    loss = layer(x).sum()
    loss.backward()
    del x
    assert memory() is None
    assert_on_kernels(layer)


def test_the_gradients_of_parameters_can_be_resized():
    layer = layer_pair()[0]
    layer(images()).sum().backward()
    assert all(param.grad.untyped_storage().resizable() for param in layer.parameters())
    assert_on_kernels(layer)


def test_the_thread_count_does_not_change_a_bit():
    x, original_count, results = torch.randn(64, 6, 50, 50), torch.get_num_threads(), []
    for count in (1, 3, original_count):
        torch.set_num_threads(count)
        layer = layer_pair(dtype=torch.float32)[0]
        results.append(both_passes(layer, x))
        assert_on_kernels(layer)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_without_autograd(training, mode):
    pair = layer_pair()
    with mode():
        assert_close(*([layer.train(training)(images()), layer.state_dict()] for layer in pair))
    assert_on_kernels(pair[0], passes=("forward",))


def test_a_batch_of_gradients():
    pair, x = layer_pair(2), torch.randn(4, 6, dtype=torch.float64)
    assert_close(*(torch.autograd.functional.jacobian(layer, x, vectorize=True) for layer in pair))
    assert_fell_back(pair[0], "the gradient has no memory", passes=("forward",))


def test_a_gradient_that_is_a_symbolic_zero():
    pair = layer_pair()
    assert_close(*(both_passes(layer, images(), lambda f, x: f(x).sgn()) for layer in pair))
    assert_fell_back(pair[0], "the gradient has no memory", passes=("forward",))


def unaligned_copy(tensor):
    memory = bytearray(tensor.nbytes + 1)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=1)
    assert flat.data_ptr() % tensor.itemsize
    return flat.view(tensor.shape).copy_(tensor.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("training", [True, False])
def test_unaligned_tensors_run_on_the_kernels_in_place(training, dtype):
    unaligned, aligned = (layer_pair(dtype=dtype)[0].train(training) for _ in range(2))
    tensors = [unaligned.weight, unaligned.bias, unaligned.running_mean, unaligned.running_var]
    for tensor in tensors:
        tensor.data = unaligned_copy(tensor)
    addresses = [tensor.data_ptr() for tensor in tensors]
    results = []
    for layer, prepare in ((unaligned, unaligned_copy), (aligned, torch.clone)):
        x = prepare(images(dtype)).requires_grad_()
        y = layer(x)
        gradients = torch.autograd.grad(y, [x, *layer.parameters()], prepare(images(dtype).sin()))
        results.append([y, gradients, layer.state_dict()])
    assert_close(*results, rtol=0, atol=0)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert_on_kernels(unaligned)


def test_the_size_from_which_the_kernels_run(monkeypatch):
    monkeypatch.undo()
    model = nn.Sequential(fastdl.torch.BatchNorm1d(256))
    model(torch.randn(255, 256))
    assert_fell_back(model, "fewer than 65,536 values")
    model(torch.randn(256, 256))
    assert_on_kernels(model, passes=("forward",))
