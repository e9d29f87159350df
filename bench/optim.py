"""One optimizer step over a whole model."""

import functools
from typing import Any

import numpy as np

import fastdl
from bench.common import Calls, Contender, aligned_words, bare_calls, jax_module, noise
from bench.workloads import Workload

LR = 1e-3


def arrays(workload: Workload) -> list[Any]:
    return [noise(shape, workload) for shape in workload.spec["shapes"]]


def gradients(workload: Workload) -> list[Any]:
    return [np.asarray(each, order=workload.spec.get("grad_order")) for each in arrays(workload)]


def options_of(workload: Workload) -> dict[str, Any]:
    return dict(workload.spec.get("options", {}))


def ours(workload: Workload, check_finite: bool = False) -> Calls:
    options, kind = options_of(workload), workload.operation
    if "nesterov" in options:
        kind, options["momentum"] = "SGD", 0.9
    optimizer = getattr(fastdl, kind)(arrays(workload), LR, check_finite=check_finite, **options)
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


def tensor_by_tensor(workload: Workload, update: Any, *scalars: Any) -> Calls:
    if "options" in workload.spec or "zero_steps" in workload.spec:
        return
    pairs = list(zip(arrays(workload), gradients(workload), strict=True))
    if workload.spec.get("grad_order") != "F":
        pairs = [(w.ravel(), g.ravel()) for w, g in pairs]
    tensors = [(w, g, np.zeros_like(w), np.zeros_like(w), *scalars) for w, g in pairs]

    def step() -> None:
        for tensor in tensors:
            update(*tensor)

    yield step


def plain_numpy(workload: Workload) -> Calls:
    formula = {"Momentum": momentum_formula, "RMSprop": rmsprop_formula, "Adam": adam_formula}
    return tensor_by_tensor(workload, formula[workload.operation], 100)


@functools.cache
def numba_loop(kind: str, real: Any, parallel: bool) -> Any:
    import numba

    lr, eps, keep1, keep2 = real(LR), real(1e-8), real(0.9), real(0.999)
    take1, take2 = real(0.1), real(0.001)

    def momentum(w: Any, g: Any, m: Any, v: Any, t: float) -> None:
        for i in numba.prange(len(w)):
            m[i] = keep1 * m[i] + take1 * g[i]
            w[i] -= lr * m[i]

    def rmsprop(w: Any, g: Any, m: Any, v: Any, t: float) -> None:
        for i in numba.prange(len(w)):
            v[i] = keep1 * v[i] + take1 * g[i] * g[i]
            w[i] -= lr * g[i] / np.sqrt(v[i] + eps)

    def adam(w: Any, g: Any, m: Any, v: Any, t: float) -> None:
        rate, scale = real(LR / (1 - 0.9**t)), real((1 - 0.999**t) ** -0.5)
        for i in numba.prange(len(w)):
            m[i] = keep1 * m[i] + take1 * g[i]
            v[i] = keep2 * v[i] + take2 * g[i] * g[i]
            w[i] -= rate * m[i] / (np.sqrt(v[i]) * scale + eps)

    loop = {"Momentum": momentum, "RMSprop": rmsprop, "Adam": adam}[kind]
    return numba.njit(loop, parallel=parallel, fastmath=True, error_model="numpy")


def numba(workload: Workload) -> Calls:
    real = np.dtype(workload.spec.get("dtype", "float32")).type
    for parallel in (False, True) * (workload.spec.get("grad_order") != "F"):
        yield from tensor_by_tensor(workload, numba_loop(workload.operation, real, parallel), 100.0)


def torch_step(workload: Workload, make: Any, **options: Any) -> Calls:
    import torch

    if "zero_steps" in workload.spec:
        return

    def tensors(source: Any) -> list[Any]:  # PyTorch's own memory is aligned, which it prefers.
        shared = map(torch.from_numpy, source(workload))
        return [each if "offset" in workload.spec else each.clone() for each in shared]

    params, limit = tensors(arrays), options.pop("max_grad_norm", None)
    for param, grad in zip(params, tensors(gradients), strict=True):
        param.grad = grad
    if workload.spec.get("grad_order") == "F" and options.pop("fused", False):
        options["foreach"] = True  # The fused kernels pair values by their order in memory.
    optimizer = make(params, lr=LR, **options)

    def clipped_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, limit, foreach=True)
        optimizer.step()

    yield clipped_step if limit else optimizer.step


def pytorch(workload: Workload) -> Calls:
    from torch import optim

    options = options_of(workload)
    if workload.operation == "Momentum":
        options["dampening"] = 0 if "nesterov" in options else 0.9
        return torch_step(workload, optim.SGD, momentum=0.9, fused=True, **options)
    if workload.operation == "RMSprop":
        return torch_step(workload, optim.RMSprop, alpha=0.9, foreach=True, **options)
    make = optim.AdamW if options.pop("decoupled_decay", False) else optim.Adam
    return torch_step(workload, make, fused=True, **options)


def deepspeed(workload: Workload) -> Calls:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    options = options_of(workload)
    unusual = workload.spec.get("dtype") == "float64" or workload.spec.get("grad_order") == "F"
    unsupported = unusual or options.keys() & {"amsgrad", "maximize"}
    if workload.operation == "Adam" and not unsupported:
        decoupled = options.pop("decoupled_decay", False)
        yield from torch_step(workload, DeepSpeedCPUAdam, adamw_mode=decoupled, **options)


def optax(workload: Workload) -> Calls:
    import optax

    if "zero_steps" in workload.spec or workload.spec.get("grad_order") == "F":
        return  # JAX would have put the gradient in order before the clock started.
    jax, options, stages = jax_module(), options_of(workload), []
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
    optimizer = optax.chain(*stages)

    def update(carry: Any, grads: Any) -> Any:
        moves, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], moves), state

    params, grads = ([jax.numpy.array(each) for each in arrays(workload)] for _ in range(2))
    carry, compiled = (params, optimizer.init(params)), jax.jit(update, donate_argnums=0)

    def step() -> None:
        nonlocal carry
        carry = compiled(carry, grads)
        carry[0][-1].block_until_ready()

    yield step


def bare(workload: Workload) -> Calls:
    extra = options_of(workload).keys() & {"amsgrad", "centered", "momentum"}
    count = 3 + (workload.operation == "Adam") + len(extra)
    words = sum(array.nbytes for array in arrays(workload)) // 4
    stride = words // 16 * 16 + 16
    yield from bare_calls("update", aligned_words(count * stride), count, stride, words)


CONTENDERS: dict[str, Contender] = {
    "fastdl": ours,
    "fastdl, checked": functools.partial(ours, check_finite=True),
    "NumPy": plain_numpy,
    "PyTorch": pytorch,
    "DeepSpeed": deepspeed,
    "JAX": optax,
    "Numba": numba,
    "bare loop": bare,
}
