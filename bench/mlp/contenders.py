"""An epoch of a dense network with ReLU, BatchNorm and Adam, or its prediction.

`MLP` also standardizes its inputs and checks its gradients, which no peer does. scikit-learn has
no BatchNorm, and so has less to do. The data is random, since no time depends on it.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import fastdl
from bench.harness.bare import bare_calls
from bench.harness.contender import Calls, Contenders, import_jax, noise, torch_compile
from bench.harness.workload import Workload

CLASSES = 10
NO_CONTEXT = contextlib.nullcontext()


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


def precision_option(workload: Workload) -> dict[str, str]:
    return {"precision": workload.spec["precision"]} if "precision" in workload.spec else {}


def ours(workload: Workload) -> Calls:
    X, y = data(workload)
    hidden, batch = workload.spec["hidden"], workload.spec["batch"]
    net = fastdl.MLP(hidden, batch_size=batch, dtype=X.dtype, **precision_option(workload))
    return train_or_predict(workload, lambda: net.fit(X, y, epochs=1), net.predict)


def ours_in_float32(workload: Workload) -> Calls:
    if "precision" in workload.spec:
        spec = {key: value for key, value in workload.spec.items() if key != "precision"}
        yield from ours(dataclasses.replace(workload, spec=spec))


def estimator_calls(workload: Workload, kind: Any, **options: Any) -> Calls:
    X, y = data(workload)
    model = kind(workload.spec["hidden"], batch_size=workload.spec["batch"], **options)
    epoch = functools.partial(model.partial_fit, X, y, classes=np.arange(CLASSES))
    return train_or_predict(workload, epoch, model.predict)


def our_estimator(workload: Workload) -> Calls:
    from fastdl.sklearn import MLPClassifier

    return estimator_calls(
        workload, MLPClassifier, batchnorm="before", **precision_option(workload)
    )


def scikit_learn(workload: Workload) -> Calls:
    from sklearn.neural_network import MLPClassifier

    if "precision" not in workload.spec:
        yield from estimator_calls(workload, MLPClassifier)


def products_at_peak(workload: Workload) -> Calls:
    """As many multiply-adds as the products have, on values that stay in registers."""
    if workload.kind == "random" or "precision" in workload.spec:
        return
    first, *others = (inputs * units for inputs, units in layer_shapes(workload))
    if "predict" in workload.spec:
        count = workload.spec["predict"] * (first + sum(others))
    else:  # The first layer needs no gradient for its inputs.
        count = workload.spec["shape"][0] * (2 * first + 3 * sum(others))
    words_per_value = np.dtype(workload.spec.get("dtype", "float32")).itemsize // 4
    yield from bare_calls("multiply_add", count * words_per_value)


def epoch_of_steps(workload: Workload, step: Callable[[Any, Any], object]) -> Calls:
    X, y = data(workload)
    rng = np.random.default_rng(0)

    def epoch() -> None:
        for rows in rng.permutation(len(X)).reshape(-1, workload.spec["batch"]):
            step(X[rows], y[rows])

    yield epoch


def numpy_epoch(workload: Workload) -> Calls:
    """The step as one would write it by hand."""
    layers = initial_layers(workload)
    moments = [[np.zeros((2, *array.shape), array.dtype) for array in layer] for layer in layers]
    running = [np.ones((2, width), layers[0][0].dtype) for width in workload.spec["hidden"]]
    step_numbers = itertools.count(1)

    def step(x: Any, labels: Any) -> None:
        saved = []
        for (W, gamma, beta), statistics in zip(layers, running, strict=False):
            z = x @ W
            mean, var = z.mean(0), z.var(0)
            statistics += 0.1 * (np.stack([mean, var]) - statistics)
            r = 1 / np.sqrt(var + 1e-5)
            x_hat = (z - mean) * r
            h = np.maximum(gamma * x_hat + beta, 0)
            saved.append((x, x_hat, gamma * r, h))
            x = h
        z = x @ layers[-1][0] + layers[-1][2]
        dz = np.exp(z - z.max(1, keepdims=True))
        dz /= dz.sum(1, keepdims=True)
        dz[np.arange(len(x)), labels] -= 1
        dz /= len(x)
        grads = [[x.T @ dz, 0, dz.sum(0)]]
        for (W_above, *_), (x, x_hat, scale, h) in zip(layers[:0:-1], saved[::-1], strict=True):
            delta = dz @ W_above.T * (h > 0)
            dgamma, dbeta = (delta * x_hat).sum(0), delta.sum(0)
            dz = scale * (delta - (dbeta + x_hat * dgamma) / len(x))
            grads.insert(0, [x.T @ dz, dgamma, dbeta])
        t = next(step_numbers)
        flat = map(itertools.chain.from_iterable, (layers, grads, moments))
        for param, grad, (m, v) in zip(*flat, strict=True):
            m += 0.1 * (grad - m)
            v += 0.001 * (grad * grad - v)
            param -= 1e-3 / (1 - 0.9**t) * m / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

    return epoch_of_steps(workload, step)


def reference_epoch(workload: Workload) -> Calls:
    from fastdl import reference

    weights, gammas, biases = map(list, zip(*initial_layers(workload), strict=True))
    params = {"weights": weights, "biases": biases, "gammas": gammas[:-1]}
    statistics = {name: [np.ones_like(g) for g in gammas[:-1]] for name in ("means", "variances")}
    arrays = list(itertools.chain(*params.values()))
    moments = [np.zeros((2, *array.shape), array.dtype) for array in arrays]
    step_numbers = itertools.count(1)

    def update(grads: Any) -> None:
        t = next(step_numbers)
        for param, grad, (m, v) in zip(
            arrays, itertools.chain(*grads.values()), moments, strict=True
        ):
            reference.adam_update(param, grad, m, v, t, lr=1e-3)

    step = functools.partial(reference.training_step, params, statistics, update=update)
    return epoch_of_steps(workload, step)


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
        with torch.autocast("cpu", torch.bfloat16) if "precision" in workload.spec else NO_CONTEXT:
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


def onnx_prediction(workload: Workload) -> Calls:
    """BatchNorm is taken to be folded into the weights, as the runtime's optimizer would do."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    rows = queries(workload)
    nodes, constants, last = [], [], "x"
    for k, (W, _, shift) in enumerate(initial_layers(workload)):
        if k:
            nodes.append(helper.make_node("Relu", [last], [last := f"h{k}"]))
        constants += [numpy_helper.from_array(W, f"W{k}"), numpy_helper.from_array(shift, f"b{k}")]
        nodes.append(helper.make_node("Gemm", [last, f"W{k}", f"b{k}"], [last := f"z{k}"]))
    nodes.append(helper.make_node("ArgMax", [last], ["label"], axis=1, keepdims=0))
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(rows.dtype), rows.shape)
    label = helper.make_tensor_value_info("label", TensorProto.INT64, [len(rows)])
    graph = helper.make_graph(nodes, "network", [x], [label], constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    for threads in sorted({1, fastdl.get_num_threads()}):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        yield functools.partial(session.run, None, {"x": rows})


def jax_epoch(workload: Workload) -> Calls:
    """The whole epoch is one compiled scan, which leaves out a short last batch."""
    import optax

    jax = import_jax()
    batch = workload.spec["batch"]
    optimizer = optax.adam(1e-3)
    X, y = map(jax.numpy.array, data(workload))
    params = initial_layers(workload)
    running = [np.ones((2, width), X.dtype) for width in workload.spec["hidden"]]

    def multiply(x: Any, W: Any) -> Any:
        if "precision" not in workload.spec:
            return x @ W
        # With a bfloat16 result, the products of the backward pass are in bfloat16 too.
        return (x.astype("bfloat16") @ W.astype("bfloat16")).astype(W.dtype)

    def loss(params: Any, x: Any, labels: Any) -> Any:
        statistics = []
        for W, gamma, beta in params[:-1]:
            z = multiply(x, W)
            mean, var = z.mean(0), z.var(0)
            statistics.append(jax.numpy.stack([mean, var]))
            x = jax.nn.relu((z - mean) * (gamma * jax.lax.rsqrt(var + 1e-5)) + beta)
        logits = multiply(x, params[-1][0]) + params[-1][2]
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
        "fastdl, float32": ours_in_float32,
        "PyTorch": pytorch_epoch,
        "torch.compile": functools.partial(pytorch_epoch, compiled=True),
        "JAX": jax_epoch,
        "scikit-learn": scikit_learn,
        "peak": products_at_peak,
    },
    "Training steps": {"fastdl": ours, "NumPy": numpy_epoch, "reference": reference_epoch},
    "Prediction": {
        "fastdl": ours,
        "fastdl, estimator": our_estimator,
        "PyTorch": pytorch_prediction,
        "torch.compile": functools.partial(pytorch_prediction, compiled=True),
        "JAX": jax_prediction,
        "ONNX Runtime": onnx_prediction,
        "scikit-learn": scikit_learn,
        "peak": products_at_peak,
    },
}
