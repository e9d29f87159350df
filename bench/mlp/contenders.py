"""An epoch of a dense network with ReLU, BatchNorm and Adam, or its prediction.

`MLP` also standardizes its inputs and checks its gradients, which no peer does. scikit-learn has
no BatchNorm, and so has less to do. The data is random, since no time depends on it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import fastdl
from bench.harness.contender import Calls, Contenders, import_jax, noise, torch_compile
from bench.harness.workload import Workload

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
    X, y = data(workload)
    net = fastdl.MLP(workload.spec["hidden"], batch_size=workload.spec["batch"], dtype=X.dtype)
    return train_or_predict(workload, lambda: net.fit(X, y, epochs=1), net.predict)


def estimator_calls(workload: Workload, kind: Any, **options: Any) -> Calls:
    X, y = data(workload)
    model = kind(workload.spec["hidden"], batch_size=workload.spec["batch"], **options)
    epoch = functools.partial(model.partial_fit, X, y, classes=np.arange(CLASSES))
    return train_or_predict(workload, epoch, model.predict)


def our_estimator(workload: Workload) -> Calls:
    from fastdl.sklearn import MLPClassifier

    return estimator_calls(workload, MLPClassifier, batchnorm="before")


def scikit_learn(workload: Workload) -> Calls:
    from sklearn.neural_network import MLPClassifier

    return estimator_calls(workload, MLPClassifier)


def product_operands(workload: Workload) -> list[tuple[Any, Any, Any]]:
    """The two factors and the output of each matrix product in an epoch."""
    batch = workload.spec["batch"]
    step = []
    for depth, (n, m) in enumerate(layer_shapes(workload)):
        x, dx, z, dz = (noise((batch, width), workload) for width in (n, n, m, m))
        W, dW = (noise((m, n), workload).T for _ in range(2))
        step += [(x, W, z), (x.T, dz, dW)]
        if depth > 0:
            step.append((dz, W.T, dx))
    return step * math.ceil(workload.spec["shape"][0] / batch)


def our_products(workload: Workload) -> Calls:
    from fastdl.dense._product import multiply
    from fastdl.dense.blas import own_threads

    operands = product_operands(workload)

    def products() -> None:
        with own_threads() as cuts:
            for a, b, out in operands:
                multiply(a, b, out, *cuts)

    if workload.kind != "random":
        yield products


def numpy_products(workload: Workload) -> Calls:
    operands = product_operands(workload)

    def products() -> None:
        for a, b, out in operands:
            np.matmul(a, b, out)

    if workload.kind != "random":
        yield products


def torch_network(workload: Workload) -> Any:
    import torch
    from torch import nn

    *hidden, last = layer_shapes(workload)
    layers = []
    for n, m in hidden:
        layers += [nn.Linear(n, m, bias=False), nn.BatchNorm1d(m), nn.ReLU(inplace=True)]
    dtype = getattr(torch, workload.spec.get("dtype", "float32"))
    return nn.Sequential(*layers, nn.Linear(*last)).to(dtype)


def pytorch_epoch(workload: Workload, compiled: bool = False) -> Calls:
    import torch

    X, y = map(torch.from_numpy, data(workload))
    batch = workload.spec["batch"]
    model = torch_network(workload)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def loss(x: Any, labels: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x), labels)

    # A short last batch runs uncompiled, which saves compiling the model a second time.
    full_batch_loss = torch_compile(loss) if compiled else loss

    def epoch() -> None:
        for rows in torch.randperm(len(X)).split(batch):
            optimizer.zero_grad()
            batch_loss = full_batch_loss if len(rows) == batch else loss
            batch_loss(X.index_select(0, rows), y[rows]).backward()
            optimizer.step()

    yield epoch


def pytorch_prediction(workload: Workload, compiled: bool = False) -> Calls:
    import torch

    rows = queries(workload)
    model = torch_network(workload).eval()

    def classify(x: Any) -> Any:
        return model(x).argmax(1)

    # Freezing lets the compiler treat the weights as constants.
    chosen = torch_compile(classify, freezing=True) if compiled else classify

    def predict() -> Any:
        with torch.inference_mode():
            return chosen(torch.from_numpy(rows))

    yield predict


def initial_layers(workload: Workload) -> list[list[Any]]:
    """For each layer: the weights, a scale and a shift."""
    layers = []
    for n, m in layer_shapes(workload):
        W = noise((n, m), workload) * n**-0.5
        layers.append([W, np.ones(m, W.dtype), np.ones(m, W.dtype)])
    return layers


def jax_prediction(workload: Workload) -> Calls:
    """BatchNorm is taken to be folded into the weights, as a user could do beforehand."""
    jax = import_jax()
    rows = queries(workload)
    layers = jax.tree.map(jax.numpy.array, initial_layers(workload))

    @jax.jit
    def classify(layers: Any, x: Any) -> Any:
        for W, _, shift in layers[:-1]:
            x = jax.nn.relu(x @ W + shift)
        W, _, shift = layers[-1]
        return (x @ W + shift).argmax(1)

    yield lambda: np.asarray(classify(layers, rows))


def jax_epoch(workload: Workload) -> Calls:
    """The whole epoch is one compiled scan, which leaves out a short last batch."""
    import optax

    jax = import_jax()
    batch = workload.spec["batch"]
    optimizer = optax.adam(1e-3)
    X, y = map(jax.numpy.array, data(workload))
    params = initial_layers(workload)
    running = [np.ones((2, width), X.dtype) for width in workload.spec["hidden"]]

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


CONTENDERS: Contenders = {
    "Training epoch": {
        "fastdl": ours,
        "fastdl, estimator": our_estimator,
        "PyTorch": pytorch_epoch,
        "torch.compile": functools.partial(pytorch_epoch, compiled=True),
        "JAX": jax_epoch,
        "scikit-learn": scikit_learn,
        "products, fastdl": our_products,
        "products, NumPy": numpy_products,
    },
    "Prediction": {
        "fastdl": ours,
        "fastdl, estimator": our_estimator,
        "PyTorch": pytorch_prediction,
        "torch.compile": functools.partial(pytorch_prediction, compiled=True),
        "JAX": jax_prediction,
        "scikit-learn": scikit_learn,
    },
}
