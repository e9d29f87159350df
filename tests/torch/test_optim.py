"""The optimizers against PyTorch's own.

A comparison would pass for nothing if PyTorch's code did the work on both sides. So every step
goes through `step`, which checks for each parameter which code updated it.
"""

import copy
import inspect
import pickle
from contextlib import ExitStack, nullcontext
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._python_dispatch import TorchDispatchMode

import fastdl.torch
from fastdl.torch import optim

adam, rmsprop, sgd = (import_module(f"torch.optim.{name}") for name in ("adam", "rmsprop", "sgd"))

NAMES = ["SGD", "RMSprop", "Adam", "AdamW"]
MORE_OPTIONS = {
    "SGD": [{}],
    "RMSprop": [{}, {"eps": 1e-3, "alpha": 0.5}],
    "Adam": [{}, {"eps": 1e-3, "betas": (0.5, 0.8)}],
}
GRID = [
    pytest.param(info.optim_cls.__name__, case.kwargs | more, id=f"{info.name}-{case.desc}-{more}")
    for info in optim_db
    if info.optim_cls.__name__ in NAMES
    for case in info.optim_inputs_func(device="cpu")
    for more in MORE_OPTIONS[info.optim_cls.__name__.removesuffix("W")]
]
# The functions that run each of PyTorch's implementations. Each takes the parameters first.
IMPLEMENTATIONS = {
    "loop": [
        (adam, "_single_tensor_adam"),
        (sgd, "_single_tensor_sgd"),
        (rmsprop, "_single_tensor_rmsprop"),
    ],
    "foreach": [
        (adam, "_multi_tensor_adam"),
        (sgd, "_multi_tensor_sgd"),
        (rmsprop, "_multi_tensor_rmsprop"),
    ],
    "fused": [
        (adam, "_fused_adam"),
        (sgd, "_fused_sgd"),
        (optim, "fused_adam"),
        (optim, "fused_adamw"),
        (optim, "fused_sgd"),
    ],
}
every_optimizer = pytest.mark.parametrize("name", NAMES)


def parameters(dtype=torch.float64):
    torch.manual_seed(0)
    convolution = torch.randn(40, 30, 5, 5).to(memory_format=torch.channels_last)
    tensors = [convolution, torch.randn(7), torch.randn(()), torch.randn(6, 4).T]
    return [Parameter(tensor.to(dtype)) for tensor in tensors]


def twins(name, make=parameters, **options):
    """Our optimizer and PyTorch's, each over its own equal parameters."""
    momentum = {"momentum": 0.9} if name in ("SGD", "RMSprop") and not options else {}
    return [
        getattr(home, name)(make(), **copy.deepcopy(options | momentum))
        for home in (fastdl.torch, torch.optim)
    ]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def step(optimizer, fallbacks=None, call=None):
    """Takes a step, and checks that the kernels updated every parameter but the `fallbacks`.

    `fallbacks` maps a parameter's index to PyTorch's implementation and a part of the reason.
    """
    call = call or optimizer.step
    if not hasattr(optimizer, "_fallback_reasons"):
        return call()
    spies = []
    with ExitStack() as stack:
        for implementation, functions in IMPLEMENTATIONS.items():
            for module, function in functions:
                patch = mock.patch.object(module, function, wraps=getattr(module, function))
                spies.append((implementation, stack.enter_context(patch)))
        result = call()
    ran_on = {
        param: implementation
        for implementation, spy in spies
        for arguments in spy.call_args_list
        for param in arguments.args[0]
    }
    reasons = optimizer._fallback_reasons()
    assert set(reasons) == {param for param in params_of(optimizer) if param.grad is not None}
    for index, param in enumerate(params_of(optimizer)):
        if param.grad is not None and index in (fallbacks or {}):
            implementation, reason = fallbacks[index]
            assert ran_on[param] in implementation.split(" or ")
            assert reason in reasons[param]
        else:
            assert (ran_on.get(param), reasons.get(param)) == (None, None)
    return result


def all_on(implementation, reason):
    return dict.fromkeys(range(100), (implementation, reason))


def set_gradients(optimizer, seed, like_parameters=False):
    generator = torch.Generator().manual_seed(seed)
    for k, param in enumerate(params_of(optimizer)):
        grad = torch.randn(param.shape, generator=generator)
        if like_parameters:
            param.grad = torch.empty_like(param).copy_(grad)
        elif k == 1 and seed % 3 == 0:
            param.grad = None
        else:
            param.grad = (grad * 10.0 ** (-3 * k)).to(param.dtype)


def train(optimizer, seeds, after=lambda: None, fallbacks=None, like_parameters=False):
    for seed in seeds:
        set_gradients(optimizer, seed, like_parameters)
        step(optimizer, fallbacks)
        after()
    return optimizer


def assert_alike(ours, theirs, tolerance=1e-11):
    results = [[params_of(each), each.state_dict()["state"]] for each in (ours, theirs)]
    assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)
    for param, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert list(ours.state.get(param, ())) == list(theirs.state.get(other, ()))


# What runs on the kernels.


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-5)])
@pytest.mark.parametrize(("name", "options"), GRID)
def test_100_steps_over_pytorchs_option_grid(name, options, dtype, tolerance):
    pair = twins(name, lambda: parameters(dtype), foreach=False, **options)
    # PyTorch does arithmetic on float32 tensor settings in float32.
    rounded = any(
        isinstance(v, torch.Tensor) for v in [*options.values(), *options.get("betas", ())]
    )
    assert_alike(*(train(each, range(100)) for each in pair), 3e-5 if rounded else tolerance)


@every_optimizer
def test_groups_and_a_scheduler_that_cycles_momentum(name):
    pair = twins(name)
    for each in pair:
        train(each, range(2)).add_param_group({"params": parameters()[1:], "weight_decay": 0.3})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=21)
        train(each, range(2, 22), scheduler.step)
    assert_alike(*pair)


@every_optimizer
def test_a_state_moves_both_ways(name):
    pair = [train(each, range(4)) for each in twins(name)]
    expected = train(twins(name)[1], range(9))
    states = [copy.deepcopy(each.state_dict()) for each in pair]
    for each, state in zip(pair, reversed(states), strict=True):
        each.state.clear()
        each.load_state_dict(state)
        assert_alike(train(pickle.loads(pickle.dumps(each)), range(4, 9)), expected)


@every_optimizer
def test_swapped_storage_and_replaced_state(name):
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
def test_nan_spreads_as_in_pytorch(name):
    pair = twins(name)
    for each in pair:
        params_of(each)[1].grad = torch.tensor([torch.nan, torch.inf, 1, 1, 1, 1, 1]).double()
        step(each)
    assert_alike(*pair)
    assert params_of(pair[0])[1][0].isnan()


@every_optimizer
def test_strided_and_empty_parameters_and_broadcast_gradients(name):
    pair = twins(name, lambda: [Parameter(torch.ones(n, 6).double()[::2]) for n in (8, 8, 0)])
    for each in pair:
        for param in params_of(each):
            param.grad = torch.arange(6.0).double().expand(param.shape)
        for _ in range(3):
            step(each)
    assert_alike(*pair)


def unaligned(tensor, offset=1):
    """A copy at an odd address, as in a model that is mapped from a safetensors file."""
    memory = torch.frombuffer(bytearray(tensor.nbytes + offset), dtype=tensor.dtype, offset=offset)
    assert memory.data_ptr() % memory.itemsize
    return memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("like_parameters", [True, False])
def test_unaligned_tensors_give_the_same_bits_in_place(name, dtype, like_parameters):
    aligned = twins(name, lambda: parameters(dtype))[0]
    shifted = twins(name, lambda: [Parameter(unaligned(p)) for p in parameters(dtype)])[0]
    addresses = [param.data_ptr() for param in params_of(shifted)]
    train(aligned, range(1, 5), like_parameters=like_parameters)
    train(shifted, [1], like_parameters=like_parameters)
    for state in shifted.state.values():
        state.update({key: unaligned(tensor, 3) for key, tensor in state.items()})
    for seed in range(2, 5):
        set_gradients(shifted, seed, like_parameters)
        for param in params_of(shifted):
            param.grad = None if param.grad is None else unaligned(param.grad, 2)
        step(shifted)
    assert_alike(shifted, aligned, 0)
    assert [param.data_ptr() for param in params_of(shifted)] == addresses


@every_optimizer
def test_the_columns_of_a_matrix_need_no_pairwise_check(name, monkeypatch):
    monkeypatch.setattr(np, "shares_memory", None)
    pair = twins(name, lambda: [Parameter(column) for column in torch.ones(5, 300).double().T])
    for each in pair:
        grads = torch.arange(1500.0).double().reshape(5, 300).T
        for param, grad in zip(params_of(each), grads, strict=True):
            param.grad = grad
        step(each)
    assert_alike(*pair)


def test_a_default_device_does_not_turn_the_kernels_off():
    pair = twins("Adam")
    with torch.device("cpu"):
        assert_alike(*(train(each, range(3)) for each in pair))


# What falls back, and to which code.


def fastest(name, dtype):
    if name.startswith("Adam"):
        return "fused"
    if dtype != torch.float64:
        return "loop"
    # Fused SGD is not used for a parameter's first step.
    return "fused or foreach" if name == "SGD" else "foreach"


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_the_half_precision_parameter_falls_back(name, dtype):
    def make():
        return [*parameters(), Parameter(torch.randn(50, 20).T.to(dtype))]

    fallbacks = {4: (fastest(name, dtype), f"its dtype is {str(dtype)[6:]}")}
    options = {"eps": 1e-3} if name != "SGD" else {"momentum": 0.9, "lr": 0.1}
    ours, theirs = twins(name, make, **options)
    if name.startswith("Adam"):
        theirs = twins(name, make, fused=True, **options)[1]
    for each in (ours, theirs):
        train(each, range(5), fallbacks=fallbacks, like_parameters=True)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("name", "options"), GRID)
def test_the_fallback_is_accurate_with_every_option(name, options, dtype):
    """PyTorch has a fused kernel that is not, which the fallback must avoid."""
    ours = twins(name, lambda: [Parameter(unaligned(torch.ones(999, dtype=dtype)))], **options)[0]
    exact = twins(name, lambda: [Parameter(torch.ones(999).double())], **options)[1]
    for each in (ours, exact):
        each.param_groups[0]["lr"] *= -0.1 / float(each.param_groups[0]["lr"])
        (param,) = params_of(each)
        for seed in range(3):
            param.grad = torch.linspace(2 + seed, 3, 999).bfloat16().to(param.dtype)
            step(each, all_on("fused or foreach or loop", ""))
    tolerance = max(4 * torch.finfo(dtype).eps, 3e-5)
    assert_close(params_of(ours)[0].double(), params_of(exact)[0], rtol=tolerance, atol=tolerance)


def test_plain_sgd_in_half_precision_gives_pytorchs_bits():
    pair = twins("SGD", lambda: parameters(torch.bfloat16), lr=0.3, weight_decay=0.1)
    fallbacks = all_on("foreach", "bfloat16")
    assert_alike(*(train(each, range(3), fallbacks=fallbacks) for each in pair), 0)


def test_one_fused_call_takes_several_dtypes():
    def make():
        return [
            Parameter(torch.ones(99, dtype=d)) for d in (torch.bfloat16, torch.float64, torch.half)
        ]

    pair = twins("AdamW", make, eps=0)[0], twins("AdamW", make, eps=0, fused=True)[1]
    for each in pair:
        train(each, range(3), fallbacks=all_on("fused", ""), like_parameters=True)
    assert_alike(*pair, 0)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    ("dtype", "implementation"), [(torch.bfloat16, "loop"), (torch.float32, "foreach")]
)
def test_tensors_in_different_memory_orders_never_reach_a_fused_kernel(name, dtype, implementation):
    pair = twins(name, lambda: [Parameter(torch.ones(30, 40, dtype=dtype).T)], eps=0)
    fallbacks = all_on(implementation, "")
    assert_alike(*(train(each, range(3), fallbacks=fallbacks) for each in pair), 0)


@pytest.mark.parametrize(
    ("options", "implementation"),
    [
        ({"foreach": True}, "foreach"),
        ({"foreach": False}, "loop"),
        ({"fused": True}, "fused"),
        ({"fused": False}, "loop"),
    ],
)
def test_an_explicit_choice_of_implementation_holds(options, implementation):
    pair = twins("Adam", lambda: parameters(torch.bfloat16), **options)
    for each in pair:
        train(each, range(3), fallbacks=all_on(implementation, "bfloat16"), like_parameters=True)
    assert_alike(*pair, 0)


def test_a_fused_fallback_leaves_groups_and_state_as_pytorch_has_them():
    ours, theirs = twins("AdamW", lambda: parameters(torch.bfloat16))
    train(ours, range(2), fallbacks=all_on("fused", "bfloat16"), like_parameters=True)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    theirs.load_state_dict(ours.state_dict())
    train(theirs, [2], like_parameters=True)
    assert [state["step"].item() for state in theirs.state.values()] == [3] * 4


def test_a_nesterov_fallback_leaves_the_gradients_alone():
    optimizer = twins("SGD", lambda: parameters(torch.complex64), momentum=0.9, nesterov=True)[0]
    set_gradients(optimizer, 1)
    before = [param.grad.clone() for param in params_of(optimizer)]
    step(optimizer, all_on("loop", "complex64"))
    assert_close([param.grad for param in params_of(optimizer)], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Adam", {"eps": 0}, "eps"),
        ("AdamW", {"eps": 0, "amsgrad": True}, "eps"),
        ("RMSprop", {"alpha": 1.0}, "below 1"),
        ("SGD", {"momentum": 0.9, "dampening": 1.5}, "dampening"),
        ("SGD", {"momentum": 0.9, "dampening": -0.5}, "dampening"),
    ],
)
def test_settings_that_only_pytorch_accepts(name, options, reason):
    pair = twins(name, **options)
    fallbacks = all_on(fastest(name, torch.float64), reason)
    for each in pair:
        train(each, range(5), fallbacks=fallbacks, like_parameters=True)
    assert_alike(*pair)


def test_an_eps_that_vanishes_in_float32_affects_only_float32():
    pair = twins("Adam", lambda: [*parameters(), Parameter(torch.ones(9))], eps=1e-60)
    for each in pair:
        train(each, range(3), fallbacks={4: ("fused", "eps")}, like_parameters=True)
    assert_alike(*pair, 1e-6)


@every_optimizer
def test_complex_parameters_and_subclasses(name):
    class Tagged(torch.Tensor):
        pass

    def make():
        tagged = torch.ones(3).double().as_subclass(Tagged).requires_grad_()
        return [*parameters(), Parameter(torch.ones(3, dtype=torch.complex128)), tagged]

    fallbacks = {4: ("foreach", "complex128"), 5: ("loop", "Tagged")}
    assert_alike(*(train(each, range(5), fallbacks=fallbacks) for each in twins(name, make)))


@every_optimizer
@pytest.mark.parametrize("parts", [np.s_[:4, 2:], np.s_[::2, ::3]])
def test_only_the_overlapping_parameters_fall_back(name, parts):
    def make():
        base = torch.ones(6).double()
        return [*parameters(), *(Parameter(base[part]) for part in parts)]

    fallbacks = dict.fromkeys([4, 5], ("loop or fused", "shares memory"))
    for each in (pair := twins(name, make)):
        train(each, range(5), fallbacks=fallbacks, like_parameters=True)
    assert_alike(*pair)


def test_one_overlap_among_many_columns():
    def make():
        W = torch.ones(5, 60).double()
        return [Parameter(view) for view in [*W.T, W[2, 10:40]]]

    fallbacks = dict.fromkeys([*range(10, 40), 60], ("loop", "shares memory"))
    for each in (pair := twins("AdamW", make)):
        train(each, range(2), fallbacks=fallbacks, like_parameters=True)
    assert_alike(*pair)


@every_optimizer
def test_a_parameter_that_is_listed_twice_takes_two_steps(name):
    with pytest.warns(UserWarning, match="duplicate parameters"):
        pair = twins(name, lambda: (params := parameters()) + params[:1])
    later = "loop" if name == "RMSprop" else "fused"
    for each in pair:
        for seeds, implementation in [([0], "loop"), ([1, 2], later)]:
            fallbacks = dict.fromkeys([0, 4], (implementation, "shares memory"))
            train(each, seeds, fallbacks=fallbacks, like_parameters=True)
    assert_alike(*pair)


@every_optimizer
@pytest.mark.parametrize("sources", [(1, 0), (0, 1)], ids=["swapped", "own"])
def test_gradients_that_are_parameters(name, sources):
    pair = twins(name, lambda: [Parameter(torch.full((9,), k + 1.0).double()) for k in range(2)])
    for each in pair:
        for param, source in zip(params_of(each), sources, strict=True):
            param.grad = params_of(each)[source].detach()
        for _ in range(3):
            step(each, all_on("loop or fused", "shares memory"))
    assert_alike(*pair)


@every_optimizer
def test_a_parameter_whose_memory_holds_its_negative(name):
    pair = twins(name)
    for each in pair:
        param = params_of(train(each, [1]))[1]
        param.data = torch.complex(param.data, -param.data).conj().imag
        train(each, [2, 4], fallbacks={1: ("loop", "negated")})
    assert_alike(*pair)


def test_another_device():
    param = Parameter(torch.ones(3, device="meta"))
    param.grad = torch.ones_like(param)
    optimizer = fastdl.torch.Adam([param])
    step(optimizer, all_on("loop", "meta"))
    assert optimizer.state[param]["exp_avg"].is_meta


def test_a_sparse_gradient():
    pair = twins("SGD", lr=0.5)
    for each in pair:
        set_gradients(each, 1)
        params_of(each)[1].grad = torch.arange(7.0).double().to_sparse()
        step(each, {1: ("loop", "its gradient is sparse")})
    assert_alike(*pair)


def test_a_differentiable_step():
    start = torch.ones(2, requires_grad=True)
    param = start.clone()
    param.retain_grad()
    param.grad = start * 3
    step(fastdl.torch.SGD([param], lr=0.5, differentiable=True), all_on("loop", "differentiable"))
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [-0.5, -0.5]


def make_sparse(optimizer, param):
    param.grad = param.grad.to_sparse()


def make_float32(optimizer, param):
    param.grad_dtype, param.grad = None, None
    param.grad = torch.ones(param.shape)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (make_sparse, RuntimeError, "sparse"),
        (make_float32, RuntimeError, "dtype"),
        (lambda o, p: o.state[p].update(step=0), RuntimeError, "singleton tensors"),
        (lambda o, p: o.state[p].pop("exp_avg"), KeyError, "exp_avg"),
        (lambda o, p: o.state[p].update(exp_avg=torch.ones(2).double()), RuntimeError, "size"),
    ],
)
def test_nothing_moves_when_pytorch_refuses_a_parameter(spoil, error, message):
    for each in twins("Adam", lambda: [*parameters()[1:], Parameter(torch.ones(3).bfloat16())]):
        train(each, [1], fallbacks={3: ("fused", "bfloat16")})
        before = [param.detach().clone() for param in params_of(each)]
        spoil(each, params_of(each)[0])
        with pytest.raises(error, match=message):
            each.step()
        assert_close(params_of(each), before, rtol=0, atol=0)


@pytest.mark.parametrize("made", ["parameters", "state"])
def test_inference_tensors_are_updated_only_in_inference_mode(made):
    with torch.inference_mode() if made == "parameters" else nullcontext():
        pair = twins("Adam")
    with torch.inference_mode():
        assert_alike(*(train(each, [1]) for each in pair))
    for each in pair:
        with pytest.raises(RuntimeError, match="inference tensor"):
            each.step()


# What other code can observe.


@every_optimizer
def test_signatures_and_attributes_are_pytorchs(name):
    ours, theirs = twins(name)
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert inspect.signature(ours.step) == inspect.signature(theirs.step)
    assert isinstance(ours, type(theirs))
    assert (repr(ours), ours.defaults) == (repr(theirs), theirs.defaults)
    assert vars(ours).keys() == vars(theirs).keys()
    train(ours, [0])


def test_the_reasons_belong_to_the_last_step_and_are_not_copied():
    optimizer = twins("Adam")[0]
    assert optimizer._fallback_reasons() == {}
    train(optimizer, [1, 3]).zero_grad()
    assert len(optimizer._fallback_reasons()) == 3
    for duplicate in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert duplicate._fallback_reasons() == {}
        train(duplicate, [1])


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["kernels", "fallback"])
def test_autograd_sees_every_tensor_that_a_step_writes(name, dtype):
    fallbacks = all_on(fastest(name, dtype), "bfloat16") if dtype == torch.bfloat16 else None
    optimizer = twins(name, lambda: parameters(dtype))[0]
    train(optimizer, [1], fallbacks=fallbacks, like_parameters=True)
    params = params_of(optimizer)
    loss = (params[1] * params[1]).sum()
    written = params + [t for state in optimizer.state.values() for t in state.values()]
    versions = [tensor._version for tensor in written]
    grad_versions = [param.grad._version for param in params]
    step(optimizer, fallbacks)
    assert all(t._version > version for t, version in zip(written, versions, strict=True))
    assert [param.grad._version for param in params] == grad_versions
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class FunctionLog(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(getattr(function, "__name__", function))
        return function(*args, **kwargs or {})


class DispatchLog(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **kwargs or {})


@every_optimizer
@pytest.mark.parametrize("mode_type", [FunctionLog, DispatchLog])
def test_a_mode_sees_the_calls_of_pytorchs_step(name, mode_type):
    def step_in_mode():
        with mode:
            each.step()

    pair, logs = twins(name), []
    for each in pair:
        set_gradients(each, 1)
        mode = mode_type()
        mode.calls = []
        step(each, all_on("loop", "Mode is active"), step_in_mode)
        logs.append(mode.calls)
    assert logs[0] == logs[1] != []
    assert_alike(*pair, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_compiled_step_is_pytorchs(name):
    pair = twins(name, lambda: parameters()[1:])
    for each in pair:
        torch.compiler.reset()
        compiled = torch.compile(lambda each=each: each.step(), backend="eager")
        for seed in (1, 2):
            set_gradients(each, seed)
            compiled()
    assert_alike(*pair)
    reasons = pair[0]._fallback_reasons()
    assert ["torch.compile" in reasons[param] for param in params_of(pair[0])] == [True] * 3


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_unscales_and_skips_as_with_pytorch(fused):
    pair = twins("Adam", lambda: parameters(torch.float32)[1:], fused=fused)
    for each in pair:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, torch.inf, 2.0):
            each.zero_grad()
            scaler.scale(sum((param**2).sum() for param in params_of(each)) * factor).backward()
            fallbacks = all_on("fused", "GradScaler") if fused else None
            step(each, fallbacks, lambda each=each, scaler=scaler: scaler.step(each))
            scaler.update()
    assert_alike(*pair, 1e-6)
    assert pair[0].state[params_of(pair[0])[0]]["step"] == 2


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["kernels", "fallback"])
def test_closures_and_hooks_run_once(name, dtype):
    optimizer, calls = twins(name, lambda: parameters(dtype))[0], []
    optimizer.register_step_pre_hook(lambda _, args, kwargs: calls.append(list(kwargs)))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        params_of(optimizer)[1].sum().backward()
        return 5

    fallbacks = all_on(fastest(name, dtype), "bfloat16") if dtype == torch.bfloat16 else None
    with torch.no_grad():
        assert step(optimizer, fallbacks, lambda: optimizer.step(closure=closure)) == 5
    assert calls == [["closure"], "closure", "after"]


def test_a_subclass_runs_hooks_once():
    class Logged(fastdl.torch.SGD):
        def step(self):
            return super().step()

    optimizer, calls = Logged(parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    train(optimizer, [0])
    assert calls == ["before"]


def test_the_profiler_sees_a_step():
    with torch.autograd.profiler.profile() as profile:
        train(twins("Adam")[0], [0])
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.function_events]
