import copy
import inspect
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_optimizers import optim_db

import fastdl.torch
from fastdl.torch import optim

NAMES = ["SGD", "RMSprop", "Adam", "AdamW"]
VARIED = {
    "SGD": [{}],
    "RMSprop": [{}, {"eps": 1e-3, "alpha": 0.5}],
    "Adam": [{}, {"eps": 1e-3, "betas": (0.5, 0.8)}],
}
GRID = [
    pytest.param(info.optim_cls.__name__, case.kwargs | more, id=f"{info.name}-{case.desc}-{more}")
    for info in optim_db
    if info.optim_cls.__name__ in NAMES
    for case in info.optim_inputs_func(device="cpu")
    for more in VARIED[info.optim_cls.__name__.removesuffix("W")]
]
every_optimizer = pytest.mark.parametrize("name", NAMES)


@pytest.fixture
def kernels_only(monkeypatch):
    """Falling back on PyTorch would make a comparison with it pass for nothing."""
    monkeypatch.setattr(optim._OnKernels, "_pytorchs_step", None)


def parameters(dtype=torch.float64):
    torch.manual_seed(0)
    convolution = torch.randn(40, 30, 5, 5).to(memory_format=torch.channels_last)
    tensors = [convolution, torch.randn(7), torch.randn(()), torch.randn(6, 4).T]
    return [torch.nn.Parameter(tensor.to(dtype)) for tensor in tensors]


def twins(name, make=parameters, **options):
    options = options or ({"momentum": 0.9} if name in ("SGD", "RMSprop") else {})
    return [
        getattr(home, name)(make(), **copy.deepcopy(options))
        for home in (fastdl.torch, torch.optim)
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, after=lambda: None):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for k, param in enumerate(params_of(optimizer)):
            grad = torch.randn(param.shape, generator=generator) * 10.0 ** (-3 * k)
            param.grad = None if k == 1 and step % 3 == 0 else grad.to(param.dtype)
        optimizer.step()
        after()
    return optimizer


def assert_alike(ours, theirs, tolerance=1e-11):
    results = [[params_of(each), each.state_dict()["state"]] for each in (ours, theirs)]
    assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-5)])
@pytest.mark.parametrize(("name", "options"), GRID)
def test_100_steps_over_pytorchs_option_grid(name, options, dtype, tolerance, kernels_only):
    pair = twins(name, lambda: parameters(dtype), foreach=False, **options)
    # PyTorch does arithmetic on float32 tensor settings in float32.
    rounded = any(
        isinstance(v, torch.Tensor) for v in [*options.values(), *options.get("betas", ())]
    )
    assert_alike(*(train(each, range(100)) for each in pair), 3e-5 if rounded else tolerance)


@every_optimizer
def test_the_signature_and_defaults_are_pytorchs(name):
    ours, theirs = twins(name)
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert ours.defaults == theirs.defaults


@every_optimizer
def test_groups_and_a_scheduler_that_cycles_momentum(name, kernels_only):
    pair = twins(name)
    for each in pair:
        train(each, range(2)).add_param_group({"params": parameters()[1:], "weight_decay": 0.3})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=21)
        train(each, range(2, 22), scheduler.step)
    assert_alike(*pair)


@every_optimizer
def test_a_state_moves_both_ways(name, kernels_only):
    pair, expected = (
        [train(each, range(4)) for each in twins(name)],
        train(twins(name)[1], range(9)),
    )
    states = [copy.deepcopy(each.state_dict()) for each in pair]
    for each, state in zip(pair, reversed(states), strict=True):
        each.state.clear()
        each.load_state_dict(state)
        assert_alike(train(pickle.loads(pickle.dumps(each)), range(4, 9)), expected)


@every_optimizer
def test_swapped_storage_and_replaced_state(name, kernels_only):
    def swap():
        first, second, *_ = params_of(each)
        first.data = first.data.contiguous().clone()
        second.share_memory_()
        each.state[first] = copy.deepcopy(each.state[first])

    pair = twins(name)
    for each in pair:
        train(each, range(4), swap)
    assert_alike(*pair)


@every_optimizer
def test_nan_spreads_as_in_pytorch(name, kernels_only):
    pair = twins(name)
    for each in pair:
        params_of(each)[1].grad = torch.tensor([torch.nan, torch.inf, 1, 1, 1, 1, 1]).double()
        each.step()
    assert_alike(*pair)
    assert params_of(pair[0])[1][0].isnan()


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["kernels", "fallback"])
def test_closures_and_hooks_run_once(name, dtype):
    optimizer, calls = twins(name, lambda: parameters(dtype))[0], []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        params_of(optimizer)[1].sum().backward()
        return 5

    with torch.no_grad():
        assert optimizer.step(closure) == 5
    assert calls == ["before", "closure", "after"]


def test_autograd_sees_the_update(kernels_only):
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    train(fastdl.torch.Adam([weight]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def uncovered():
    others = [torch.ones(3, dtype=dtype) for dtype in (torch.bfloat16, torch.complex64)]
    return parameters() + [torch.nn.Parameter(tensor) for tensor in [*others, torch.ones(0)]]


def overlapping():
    return [
        torch.nn.Parameter(view)
        for base in [torch.ones(6).double()]
        for view in (base[:4], base[2:])
    ]


@every_optimizer
@pytest.mark.parametrize("make", [uncovered, overlapping])
def test_what_the_kernels_do_not_cover_is_left_to_pytorch(name, make):
    assert_alike(*(train(each, range(5)) for each in twins(name, make)))


@every_optimizer
def test_a_gradient_that_is_another_parameter_is_left_to_pytorch(name):
    pair = twins(name, lambda: [torch.nn.Parameter(torch.full((9,), k + 1.0)) for k in range(2)])
    for each in pair:
        first, second = params_of(each)
        first.grad, second.grad = second.detach(), first.detach()
        each.step()
    assert_alike(*pair, 0)


@every_optimizer
def test_strided_parameters_and_broadcast_gradients(name, kernels_only):
    pair = twins(name, lambda: [torch.nn.Parameter(torch.ones(8, 6).double()[::2]) for _ in "ab"])
    for each in pair:
        for param in params_of(each):
            param.grad = torch.arange(6.0).double().expand(4, 6)
        for _ in range(3):
            each.step()
    assert_alike(*pair)


def test_eps_zero_and_another_device():
    assert_alike(*(train(each, range(5)) for each in twins("Adam", eps=0)))
    param = torch.nn.Parameter(torch.ones(3, device="meta"))
    param.grad, optimizer = torch.ones_like(param), fastdl.torch.Adam([param])
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].is_meta


def test_sparse_gradients():
    pair = twins("SGD", lr=0.5)
    for each in [*pair, adam := twins("Adam")[0]]:
        params_of(each)[1].grad = torch.arange(7.0).double().to_sparse()
    assert_alike(*(each for each in pair if each.step() is None))
    assert not params_of(pair[0])[1].equal(parameters()[1])
    params_of(adam)[0].grad = torch.ones_like(params_of(adam)[0])
    with pytest.raises(RuntimeError, match="sparse"):
        adam.step()
    assert_close(params_of(adam), parameters(), rtol=0, atol=0)


def test_a_differentiable_step():
    start = torch.ones(2, requires_grad=True)
    param = start.clone()
    param.retain_grad()
    param.grad = start * 3
    fastdl.torch.SGD([param], lr=0.5, differentiable=True).step()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [-0.5, -0.5]


def test_a_subclass_runs_hooks_once_and_the_profiler_sees_a_step():
    class Logged(fastdl.torch.SGD):
        def step(self):
            return super().step()

    optimizer, calls = Logged(parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    train(optimizer, [0])
    assert calls == ["before"]
    with torch.autograd.profiler.profile() as profile:
        train(twins("Adam")[0], [0])
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.function_events]


def test_a_count_that_is_not_a_tensor_is_refused_as_by_pytorch():
    optimizer = train(twins("Adam")[0], [1])
    optimizer.state[params_of(optimizer)[0]]["step"] = 0
    with pytest.raises(RuntimeError, match="singleton tensors"):
        optimizer.step()


@every_optimizer
def test_a_parameter_whose_memory_holds_its_negative(name):
    def swap():
        param = params_of(each)[1]
        param.data = torch.complex(param.data, -param.data).conj().imag

    pair = twins(name)
    for each in pair:
        train(each, range(3), swap)
    assert_alike(*pair)


def test_a_missing_moment_is_refused_as_by_pytorch():
    optimizer = train(twins("Adam")[0], [1])
    del optimizer.state[params_of(optimizer)[0]]["exp_avg"]
    with pytest.raises(KeyError, match="exp_avg"):
        optimizer.step()
