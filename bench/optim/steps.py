"""One optimizer step over a whole model."""

import functools
from typing import Any

import numpy as np

import fastdl
from bench.harness.bare import aligned_words, bare_calls
from bench.harness.contender import (
    Calls,
    Contender,
    import_jax,
    noise,
    torch_compile,
    unfused_steps,
)
from bench.harness.workload import Workload
from bench.optim.workloads import arrays_per_parameter

LR = 1e-3
STEP = 100  # The step count, for the contenders that are given one.


def arrays(workload: Workload) -> list[Any]:
    return [noise(shape, workload) for shape in workload.spec["shapes"]]


def gradients(workload: Workload) -> list[Any]:
    return [np.asarray(each, order=workload.spec.get("grad_order")) for each in arrays(workload)]


def has_transposed_gradients(workload: Workload) -> bool:
    return workload.spec.get("grad_order") == "F"


def options_of(workload: Workload) -> dict[str, Any]:
    return dict(workload.spec.get("options", {}))


def ours(workload: Workload, **settings: Any) -> Calls:
    kind, options = workload.operation, options_of(workload)
    if "nesterov" in options:
        kind = "SGD"
        options["momentum"] = 0.9
    optimizer = getattr(fastdl, kind)(arrays(workload), LR, **options, **settings)
    grads = gradients(workload)
    if "zero_steps" in workload.spec:
        optimizer.step(grads)
        for grad in grads:
            grad[...] = 0
        for _ in range(workload.spec["zero_steps"]):
            optimizer.step(grads)
    yield functools.partial(optimizer.step, grads)


def momentum_formula(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
    m *= 0.9
    m += 0.1 * g
    w -= LR * m


def rmsprop_formula(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
    v *= 0.9
    v += 0.1 * g * g
    w -= LR * g / np.sqrt(v + 1e-8)


def adam_formula(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
    m *= 0.9
    m += 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    w -= LR / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)


FORMULAS = {"Momentum": momentum_formula, "RMSprop": rmsprop_formula, "Adam": adam_formula}


def tensor_by_tensor(workload: Workload, *updates: Any) -> Calls:
    """A step for each function like the formulas above, which have no options."""
    if "options" in workload.spec or "zero_steps" in workload.spec:
        return
    pairs = list(zip(arrays(workload), gradients(workload), strict=True))
    if not has_transposed_gradients(workload):
        pairs = [(w.ravel(), g.ravel()) for w, g in pairs]
    tensors = [(w, g, np.zeros(w.shape, w.dtype), np.zeros(w.shape, w.dtype)) for w, g in pairs]

    def step(update: Any) -> None:
        for w, g, m, v in tensors:
            update(w, g, m, v, STEP)

    for update in updates:
        yield functools.partial(step, update)


def plain_numpy(workload: Workload) -> Calls:
    return tensor_by_tensor(workload, FORMULAS[workload.operation])


def reference(workload: Workload) -> Calls:
    module = fastdl.reference
    updates = {
        "Momentum": lambda w, g, m, v, t: module.momentum_update(w, g, m, lr=LR),
        "RMSprop": lambda w, g, m, v, t: module.rmsprop_update(w, g, v, lr=LR),
        "Adam": lambda w, g, m, v, t: module.adam_update(w, g, m, v, t, lr=LR),
    }
    return tensor_by_tensor(workload, updates[workload.operation])


@functools.cache
def numba_loop(kind: str, real: Any, parallel: bool) -> Any:
    import numba

    lr, eps = real(LR), real(1e-8)
    decay1, weight1 = real(0.9), real(0.1)
    decay2, weight2 = real(0.999), real(0.001)

    def momentum(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
        for i in numba.prange(len(w)):
            m[i] = decay1 * m[i] + weight1 * g[i]
            w[i] -= lr * m[i]

    def rmsprop(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
        for i in numba.prange(len(w)):
            v[i] = decay1 * v[i] + weight1 * g[i] * g[i]
            w[i] -= lr * g[i] / np.sqrt(v[i] + eps)

    def adam(w: Any, g: Any, m: Any, v: Any, t: int) -> None:
        rate, scale = real(LR / (1 - 0.9**t)), real((1 - 0.999**t) ** -0.5)
        for i in numba.prange(len(w)):
            m[i] = decay1 * m[i] + weight1 * g[i]
            v[i] = decay2 * v[i] + weight2 * g[i] * g[i]
            w[i] -= rate * m[i] / (np.sqrt(v[i]) * scale + eps)

    loop = {"Momentum": momentum, "RMSprop": rmsprop, "Adam": adam}[kind]
    return numba.njit(loop, parallel=parallel, fastmath=True, error_model="numpy")


def numba(workload: Workload) -> Calls:
    if not has_transposed_gradients(workload):
        real = np.dtype(workload.spec.get("dtype", "float32")).type
        serial = numba_loop(workload.operation, real, parallel=False)
        parallel = numba_loop(workload.operation, real, parallel=True)
        yield from tensor_by_tensor(workload, serial, parallel)


def torch_parameters(workload: Workload) -> list[Any]:
    import torch

    def tensor(array: Any) -> Any:
        shared = torch.from_numpy(array)
        # PyTorch's own memory is aligned, which it prefers.
        return shared if "offset" in workload.spec else shared.clone()

    params = [tensor(array) for array in arrays(workload)]
    for param, grad in zip(params, gradients(workload), strict=True):
        param.grad = tensor(grad)
    return params


def torch_optimizer(workload: Workload, **settings: Any) -> Any:
    from torch import optim

    params = torch_parameters(workload)
    options = options_of(workload) | settings
    options.pop("max_grad_norm", None)
    if workload.operation == "Momentum":
        dampening = 0 if "nesterov" in options else 0.9
        return optim.SGD(params, LR, momentum=0.9, dampening=dampening, **options)
    if workload.operation == "RMSprop":
        return optim.RMSprop(params, LR, alpha=0.9, **options)
    kind = optim.AdamW if options.pop("decoupled_decay", False) else optim.Adam
    return kind(params, LR, **options)


def clip_and_step(workload: Workload, optimizer: Any) -> Calls:
    import torch

    limit = options_of(workload).get("max_grad_norm")

    def clipped_step() -> None:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], limit, foreach=True)
        optimizer.step()

    yield clipped_step if limit else optimizer.step


def pytorch(workload: Workload) -> Calls:
    if "zero_steps" in workload.spec:
        return
    # The fused kernels pair values by their order in memory, which is wrong for a transpose.
    if workload.operation == "RMSprop" or has_transposed_gradients(workload):
        yield from unfused_steps(torch_optimizer(workload))
    else:
        yield from clip_and_step(workload, torch_optimizer(workload, fused=True))


def compiled_pytorch(workload: Workload) -> Calls:
    optimizer = torch_optimizer(workload)
    optimizer.step()  # Creates the state, so that only the usual step is compiled.
    yield torch_compile(optimizer.step)


def deepspeed(workload: Workload) -> Calls:
    options = options_of(workload)
    unsupported = (
        workload.operation != "Adam"
        or workload.spec.get("dtype") == "float64"
        or "zero_steps" in workload.spec
        or has_transposed_gradients(workload)
        or options.keys() & {"amsgrad", "maximize"}
    )
    if unsupported:
        return
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    optimizer = DeepSpeedCPUAdam(
        torch_parameters(workload),
        lr=LR,
        weight_decay=options.get("weight_decay", 0),
        adamw_mode=options.get("decoupled_decay", False),
    )
    yield from clip_and_step(workload, optimizer)


def optax_optimizer(workload: Workload) -> Any:
    import optax

    options = options_of(workload)
    stages = []
    if "max_grad_norm" in options:
        stages.append(optax.clip_by_global_norm(options.pop("max_grad_norm")))
    if options.pop("maximize", False):
        stages.append(optax.scale(-1.0))
    decay, decoupled = options.pop("weight_decay", 0), options.pop("decoupled_decay", False)
    if decay and not decoupled:
        stages.append(optax.add_decayed_weights(decay))
    if workload.operation == "Momentum":
        stages.append(optax.sgd(LR, 0.9, **options))
    elif workload.operation == "RMSprop":
        stages.append(optax.rmsprop(LR, **options))
    elif decoupled:
        stages.append(optax.adamw(LR, weight_decay=decay))
    else:
        stages.append(optax.amsgrad(LR) if options else optax.adam(LR))
    return optax.chain(*stages)


def jitted_optax(workload: Workload) -> Calls:
    import optax

    # JAX would put a transposed gradient in order before the clock starts.
    if "zero_steps" in workload.spec or has_transposed_gradients(workload):
        return
    jax = import_jax()
    optimizer = optax_optimizer(workload)

    def update(carry: Any, grads: Any) -> Any:
        params, state = carry
        moves, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, moves), state

    params = [jax.numpy.array(each) for each in arrays(workload)]
    grads = [jax.numpy.array(each) for each in gradients(workload)]
    carry = (params, optimizer.init(params))
    compiled = jax.jit(update, donate_argnums=0)

    def step() -> None:
        nonlocal carry
        carry = compiled(carry, grads)
        carry[0][-1].block_until_ready()

    yield step


def bare(workload: Workload) -> Calls:
    count = arrays_per_parameter(workload.operation, workload.spec)
    words = sum(array.nbytes for array in arrays(workload)) // 4
    stride = words // 16 * 16 + 16
    yield from bare_calls("update", aligned_words(count * stride), count, stride, words)


CONTENDERS: dict[str, Contender] = {
    "fastdl": ours,
    "fastdl, unchecked": functools.partial(ours, check_finite=False),
    "reference": reference,
    "torch.compile": compiled_pytorch,
    "PyTorch": pytorch,
    "DeepSpeed": deepspeed,
    "JAX": jitted_optax,
    "NumPy": plain_numpy,
    "Numba": numba,
    "bare loop": bare,
}
