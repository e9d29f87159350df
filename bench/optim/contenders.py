"""SGD on columns, the update functions, `EMA` and a schedule. Other steps are in steps.py."""

import functools

import numpy as np

import fastdl
from bench.harness.contender import Calls, Contenders, input_array, input_tensor
from bench.harness.workload import Workload
from bench.optim import steps
from bench.optim.steps import LR, STEP


def our_columns(workload: Workload) -> Calls:
    """Each column is a parameter. They interleave in memory, so overlap is hard to rule out."""
    optimizer = fastdl.SGD(list(input_array(workload).T), LR)
    yield functools.partial(optimizer.step, list(input_array(workload).T.copy()))


def numpy_columns(workload: Workload) -> Calls:
    pairs = list(zip(input_array(workload).T, input_array(workload).T.copy(), strict=True))

    def step() -> None:
        for w, g in pairs:
            w -= LR * g

    yield step


def our_update(workload: Workload) -> Calls:
    w, g = input_array(workload), input_array(workload)
    m, v = np.zeros_like(w), np.zeros_like(w)
    state = {"momentum_update": [m], "rmsprop_update": [v], "adam_update": [m, v, STEP]}
    update = getattr(fastdl, workload.operation)
    yield functools.partial(update, w, g, *state[workload.operation], lr=LR)


def numpy_update(workload: Workload) -> Calls:
    w, g = input_array(workload), input_array(workload)
    formulas = {f"{name.lower()}_update": formula for name, formula in steps.FORMULAS.items()}
    formula = formulas[workload.operation]
    yield functools.partial(formula, w, g, np.zeros_like(w), np.zeros_like(w), STEP)


def our_average(workload: Workload, **settings: float) -> Calls:
    yield functools.partial(fastdl.EMA(**settings).update, input_array(workload))


def numpy_average(workload: Workload, beta: float = 0.9) -> Calls:
    average, x = input_array(workload), input_array(workload)
    yield lambda: np.add(average, (1 - beta) * (x - average), out=average)


def pytorch_average(workload: Workload, beta: float = 0.9) -> Calls:
    average, x = input_tensor(workload), input_tensor(workload)
    yield functools.partial(average.lerp_, x, 1 - beta)


def our_cosine(workload: Workload) -> Calls:
    total = workload.spec["steps"]
    yield functools.partial(fastdl.schedules.cosine(0.1, total), total // 2)


def pytorch_cosine(workload: Workload) -> Calls:
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, workload.spec["steps"])
    optimizer.step()  # PyTorch warns if the schedule steps first.
    yield schedule.step


_UPDATES = {"fastdl": our_update, "NumPy": numpy_update}
CONTENDERS: Contenders = {
    **dict.fromkeys(["Momentum", "RMSprop", "Adam"], steps.CONTENDERS),
    "SGD": {"fastdl": our_columns, "NumPy": numpy_columns},
    **dict.fromkeys(["momentum_update", "rmsprop_update", "adam_update"], _UPDATES),
    "EMA.update": {"fastdl": our_average, "NumPy": numpy_average, "PyTorch": pytorch_average},
    "EMA.update, beta 0.999": {
        "fastdl": functools.partial(our_average, beta=0.999, bias_correction=False),
        "NumPy": functools.partial(numpy_average, beta=0.999),
        "PyTorch": functools.partial(pytorch_average, beta=0.999),
    },
    "schedules.cosine": {"fastdl": our_cosine, "PyTorch": pytorch_cosine},
}
