"""An epoch of a dense network with ReLU, BatchNorm and Adam, or its prediction.

scikit-learn has no BatchNorm, and so has less to do. The data is random: no time depends on it.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastdl
from bench.common import Calls, Contender, jax_module, noise
from bench.workloads import Workload
from fastdl.dense._product import multiply
from fastdl.dense.blas import own_threads

CLASSES = 10


def data(workload: Workload) -> tuple[Any, Any]:
    X = noise(workload.spec["shape"], workload)
    return X, np.random.default_rng(0).integers(0, CLASSES, len(X))


def layer_shapes(workload: Workload) -> list[tuple[int, int]]:
    return list(itertools.pairwise([workload.spec["shape"][1], *workload.spec["hidden"], CLASSES]))


def queries(workload: Workload) -> Any:
    return noise((workload.spec["predict"], workload.spec["shape"][1]), workload)


def train_or_predict(workload: Workload, epoch: Callable[[], object], predict: Any) -> Calls:
    if "predict" in workload.spec:
        epoch()
        yield functools.partial(predict, queries(workload))
    else:
        yield epoch


def ours(workload: Workload) -> Calls:
    (X, y), spec = data(workload), workload.spec
    net = fastdl.MLP(spec["hidden"], batch_size=spec["batch"], standardize=False, dtype=X.dtype)
    return train_or_predict(workload, lambda: net.fit(X, y, 1), net.predict)


def estimator_calls(workload: Workload, kind: Any, **options: Any) -> Calls:
    (X, y), spec = data(workload), workload.spec
    model = kind(spec["hidden"], batch_size=spec["batch"], **options)
    epoch = functools.partial(model.partial_fit, X, y, classes=np.arange(CLASSES))
    return train_or_predict(workload, epoch, model.predict)


def our_estimator(workload: Workload) -> Calls:
    if importlib.util.find_spec("sklearn"):
        from fastdl.sklearn import MLPClassifier

        yield from estimator_calls(workload, MLPClassifier, batchnorm="before")


def scikit_learn(workload: Workload) -> Calls:
    from sklearn.neural_network import MLPClassifier

    return estimator_calls(workload, MLPClassifier)


def products(workload: Workload, in_strips: bool) -> Calls:
    """Only an epoch's matrix products, on our threads or on the BLAS's own."""
    if "predict" in workload.spec:
        return
    batch, operands = workload.spec["batch"], []
    for depth, (n, m) in enumerate(layer_shapes(workload)):
        x, dx, z, dz = (noise((batch, width), workload) for width in (n, n, m, m))
        W, dW = (noise((m, n), workload).T for _ in range(2))
        operands += [(x, W, z), (x.T, dz, dW), (dz, W.T, dx)][: 3 if depth else 2]
    operands *= -(-workload.spec["shape"][0] // batch)

    def on_our_threads() -> None:
        with own_threads() as cuts:
            for a, b, out in operands:
                multiply(a, b, out, *cuts)

    def on_the_blas() -> None:
        for a, b, out in operands:
            np.matmul(a, b, out)

    yield on_our_threads if in_strips else on_the_blas


def pytorch(workload: Workload) -> Calls:
    import torch
    from torch import nn

    X, y = map(torch.from_numpy, data(workload))
    *hidden, last = layer_shapes(workload)
    blocks = [(nn.Linear(n, m, bias=False), nn.BatchNorm1d(m), nn.ReLU(True)) for n, m in hidden]
    model = nn.Sequential(*itertools.chain(*blocks), nn.Linear(*last)).to(X.dtype)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch() -> None:
        model.train()
        for rows in torch.randperm(len(X)).split(workload.spec["batch"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(X.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
        model.eval()

    def predict(rows: Any) -> Any:
        with torch.inference_mode():
            return model(torch.from_numpy(rows)).argmax(1)

    return train_or_predict(workload, epoch, predict)


def jitted(workload: Workload) -> Calls:
    """The whole epoch is one compiled scan, over whole batches only."""
    import optax

    if "predict" in workload.spec:
        return
    jax, batch, optimizer = jax_module(), workload.spec["batch"], optax.adam(1e-3)
    X, y = map(jax.numpy.array, data(workload))
    shapes = layer_shapes(workload)
    params = [[noise(s, workload) * s[0] ** -0.5, *np.ones((2, s[1]), X.dtype)] for s in shapes]
    running = [np.ones((2, m), X.dtype) for _, m in shapes[:-1]]

    def loss(params: Any, x: Any, labels: Any) -> Any:
        statistics = []
        for W, gamma, beta in params[:-1]:
            z = x @ W
            mean, var = z.mean(0), z.var(0)
            statistics.append(jax.numpy.stack([mean, var]))
            x = jax.nn.relu((z - mean) * (gamma * jax.lax.rsqrt(var + 1e-5)) + beta)
        logits = x @ params[-1][0] + params[-1][2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    @functools.partial(jax.jit, donate_argnums=0)
    def scan(carry: Any, X: Any, y: Any, order: Any) -> Any:
        def step(carry: Any, rows: Any) -> Any:
            params, state, running = carry
            grads, statistics = jax.grad(loss, has_aux=True)(params, X[rows], y[rows])
            moves, state = optimizer.update(grads, state)
            running = optax.incremental_update(statistics, running, 0.1)
            return (optax.apply_updates(params, moves), state, running), None

        return jax.lax.scan(step, carry, order)[0]

    carry = jax.tree.map(jax.numpy.array, (params, optimizer.init(params), running))
    rng = np.random.default_rng(0)

    def epoch() -> None:
        nonlocal carry
        order = rng.permutation(len(X))[: len(X) // batch * batch].reshape(-1, batch)
        carry = jax.block_until_ready(scan(carry, X, y, order))

    yield epoch


CONTENDERS: dict[str, Contender] = {
    "fastdl": ours,
    "fastdl, estimator": our_estimator,
    "fastdl, products": functools.partial(products, in_strips=True),
    "NumPy, products": functools.partial(products, in_strips=False),
    "scikit-learn": scikit_learn,
    "PyTorch": pytorch,
    "JAX": jitted,
}
