"""One pass of BatchNorm. Every contender but the bare loop allocates its output."""

import functools
from typing import Any

import numpy as np

import fastdl
from bench.harness.bare import aligned_words, bare_calls
from bench.harness.contender import Calls, Contender, import_jax, noise, torch_compile
from bench.harness.workload import Workload

EPS = 1e-5


def inputs(workload: Workload) -> tuple[Any, Any, Any, int]:
    """Returns x, dy, a matrix whose rows are gamma, beta, mean and var, and the feature axis."""
    shape, axis = workload.spec["shape"], workload.spec.get("axis", 1)
    if workload.spec.get("channels_last"):
        shape, axis = (shape[0], *shape[2:], shape[1]), len(shape) - 1
    x = noise(shape, workload)
    return x, np.flip(x).copy(), 1 + abs(noise((4, shape[axis]), workload)), axis


def choose(workload: Workload, **calls: Any) -> Any:
    """The keyword argument for the workload's pass: forward, backward or inference."""
    return calls[workload.operation.split()[-1]]


def ours(workload: Workload, module: Any = fastdl) -> Calls:
    x, dy, (gamma, beta, mean, var), axis = inputs(workload)
    _, saved = module.batchnorm_forward(x, gamma, beta, axis=axis)
    yield choose(
        workload,
        forward=lambda: module.batchnorm_forward(x, gamma, beta, axis=axis),
        backward=lambda: module.batchnorm_backward(dy, saved),
        inference=lambda: module.batchnorm_inference(x, gamma, beta, mean, var, axis=axis),
    )


def array_formulas(workload: Workload) -> tuple[Any, list[Any]]:
    """The textbook formula, for NumPy or JAX, and its arguments."""
    x, dy, vectors, axis = inputs(workload)
    others = tuple(k for k in range(x.ndim) if k != axis)
    gamma, beta, mean, var = (np.expand_dims(vector, others) for vector in vectors)
    count = x.size // gamma.size

    def forward(x: Any, gamma: Any, beta: Any) -> Any:
        mean = x.mean(others, keepdims=True)
        centred = x - mean
        var = (centred * centred).mean(others, keepdims=True)
        return centred * (gamma * (var + EPS) ** -0.5) + beta, mean, var

    def backward(dy: Any, x: Any, gamma: Any, mean: Any, var: Any) -> Any:
        r = (var + EPS) ** -0.5
        x_hat = (x - mean) * r
        dbeta, dgamma = dy.sum(others, keepdims=True), (dy * x_hat).sum(others, keepdims=True)
        return (dy - dbeta / count - x_hat * (dgamma / count)) * (gamma * r), dgamma, dbeta

    def inference(x: Any, gamma: Any, beta: Any, mean: Any, var: Any) -> Any:
        scale = gamma * (var + EPS) ** -0.5
        return (x * scale + (beta - mean * scale),)

    chosen: tuple[Any, list[Any]] = choose(
        workload,
        forward=(forward, [x, gamma, beta]),
        backward=(backward, [dy, x, gamma, mean, var]),
        inference=(inference, [x, gamma, beta, mean, var]),
    )
    return chosen


def plain_numpy(workload: Workload) -> Calls:
    formula, arguments = array_formulas(workload)
    yield functools.partial(formula, *arguments)


def jitted(workload: Workload) -> Calls:
    jax = import_jax()
    formula, arguments = array_formulas(workload)
    compiled = jax.jit(formula)
    held = [jax.numpy.array(argument) for argument in arguments]
    yield lambda: compiled(*held)[0].block_until_ready()


def pytorch(workload: Workload) -> Calls:
    import torch

    *arrays, axis = inputs(workload)
    x, dy, (gamma, beta, mean, var) = (torch.from_numpy(array).clone() for array in arrays)
    x, dy = (each[None] if axis == 0 else each.movedim(axis, 1) for each in (x, dy))
    forward, backward = torch.native_batch_norm, torch.ops.aten.native_batch_norm_backward.default
    _, *saved = forward(x, gamma, beta, None, None, True, 0.1, EPS)
    yield choose(
        workload,
        forward=lambda: forward(x, gamma, beta, None, None, True, 0.1, EPS),
        backward=lambda: backward(dy, x, gamma, None, None, *saved, True, EPS, [True] * 3),
        inference=lambda: forward(x, gamma, beta, mean, var, False, 0.1, EPS),
    )


def compiled_pytorch(workload: Workload) -> Calls:
    return map(torch_compile, pytorch(workload))


def bare(workload: Workload) -> Calls:
    x, dy, *_ = inputs(workload)
    second, sums = choose(workload, forward=(0, 1), backward=(dy, 1), inference=(0, 0))
    words = x.nbytes // 4
    yield from bare_calls("normalize", x, second, aligned_words(words), words, sums)


CONTENDERS: dict[str, Contender] = {
    "fastdl": ours,
    "reference": functools.partial(ours, module=fastdl.reference),
    "NumPy": plain_numpy,
    "PyTorch": pytorch,
    "torch.compile": compiled_pytorch,
    "JAX": jitted,
    "bare loop": bare,
}
