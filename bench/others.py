"""The rest of the public functions, each beside what a user would otherwise call."""

import functools
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastdl
from bench.common import Calls, Contender, noise
from bench.optim import adam_formula, momentum_formula, rmsprop_formula
from bench.workloads import Workload

Table = dict[str, Callable[[], object]]


def ours(x: Any, rows: Any, path: Path) -> Table:
    w, m, v, ema, layer = x.copy(), x * 0, x * 0, fastdl.EMA(), fastdl.BatchNorm(x.shape[1])
    rng, cosine = np.random.default_rng(0), fastdl.schedules.cosine(0.1, 1000)
    norm, scale = fastdl.caffe.BatchNorm(x.shape[1]), fastdl.caffe.Scale(x.shape[1], bias_term=True)
    slow = fastdl.EMA(0.999, bias_correction=False)
    uniform = {"layout": "in_out", "distribution": "uniform", "rng": rng, "dtype": x.dtype}
    return {
        "momentum_update": lambda: fastdl.momentum_update(w, x, m, lr=1e-3),
        "rmsprop_update": lambda: fastdl.rmsprop_update(w, x, v, lr=1e-3),
        "Caffe's layers": lambda: norm.backward(
            scale.backward(scale.forward(norm.forward(x, training=True), training=True))
        ),
        "init.glorot, uniform": lambda: fastdl.init.glorot(x.shape, **uniform),
        "schedules.cosine": lambda: cosine(500),
        "adam_update": lambda: fastdl.adam_update(w, x, m, v, 100, lr=1e-3),
        "EMA.update": lambda: ema.update(x),
        "EMA.update, beta 0.999": lambda: slow.update(x),
        "BatchNorm layer": lambda: layer.backward(layer.forward(x, training=True)),
        "Standardizer": lambda: fastdl.Standardizer().fit_transform(x),
        "fold_batchnorm": lambda: fastdl.fold_batchnorm(x, None, layer, layout="in_out"),
        "take": lambda: fastdl.take(x, rows),
        "shuffle": lambda: fastdl.shuffle(x, rows, seed=0),
        "init.he": lambda: fastdl.init.he(x.shape, layout="in_out", rng=rng, dtype=x.dtype),
        "save and load": lambda: (fastdl.save(path, {"x": x}), fastdl.load(path)),
    }


def plain_numpy(x: Any, rows: Any, path: Path) -> Table:
    w, m, v, ones, rng = x.copy(), x * 0, x * 0, np.ones_like(x[0]), np.random.default_rng(0)

    def fold() -> Any:
        scale = ones / np.sqrt(ones + 1e-5)
        return x * scale, ones - ones * scale

    def shuffle() -> Any:
        order = rng.permutation(len(x))
        return x.take(order, 0), rows.take(order)

    return {
        "momentum_update": lambda: momentum_formula(w, x, m, v, 100),
        "rmsprop_update": lambda: rmsprop_formula(w, x, m, v, 100),
        "init.glorot, uniform": lambda: (rng.random(x.shape, x.dtype) - 0.5) * 0.1,
        "adam_update": lambda: adam_formula(w, x, m, v, 100),
        "EMA.update": lambda: np.add(w, 0.1 * (x - w), out=w),
        "Standardizer": lambda: (x - x.mean(0)) / x.std(0),
        "fold_batchnorm": fold,
        "take": lambda: x.take(rows, 0),
        "shuffle": shuffle,
        "init.he": lambda: rng.standard_normal(x.shape, x.dtype) * 0.1,
        "save and load": lambda: (np.savez(path, x=x), np.load(path)["x"]),
    }


def pytorch(array: Any, indices: Any, path: Path) -> Table:
    torch = importlib.import_module("torch")
    x, rows = torch.from_numpy(array).clone(), torch.from_numpy(indices)
    w, leaf, layer = x.clone(), x.clone().requires_grad_(), torch.nn.BatchNorm1d(x.shape[1]).to(x)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([leaf], 0.1), 1000)
    cosine.optimizer.step()

    def both_passes() -> None:
        torch.autograd.grad(layer(leaf), [leaf, *layer.parameters()], x)

    return {
        "EMA.update": lambda: w.lerp_(x, 0.1),
        "EMA.update, beta 0.999": lambda: w.lerp_(x, 0.001),
        "BatchNorm layer": both_passes,
        "Caffe's layers": both_passes,
        "init.glorot, uniform": lambda: torch.nn.init.xavier_uniform_(torch.empty_like(x)),
        "schedules.cosine": cosine.step,
        "take": lambda: x.index_select(0, rows),
        "init.he": lambda: torch.nn.init.kaiming_normal_(torch.empty_like(x)),
        "save and load": lambda: (torch.save({"x": x}, path), torch.load(path)),
    }


def scikit_learn(x: Any, rows: Any, path: Path) -> Table:
    from sklearn import preprocessing, utils

    return {
        "Standardizer": lambda: preprocessing.StandardScaler().fit_transform(x),
        "shuffle": lambda: utils.shuffle(x, rows),
    }


def calls(workload: Workload, table: Callable[[Any, Any, Path], Table]) -> Calls:
    x = noise(workload.spec["shape"], workload)
    with tempfile.TemporaryDirectory() as folder:
        known = table(x, np.random.default_rng(0).permutation(len(x)), Path(folder, "x.npz"))
        if workload.operation in known:
            yield known[workload.operation]


TABLES = {"fastdl": ours, "NumPy": plain_numpy, "PyTorch": pytorch, "scikit-learn": scikit_learn}
CONTENDERS: dict[str, Contender] = {
    name: functools.partial(calls, table=table) for name, table in TABLES.items()
}
