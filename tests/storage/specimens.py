"""A small, partly trained object of every kind, and a way to go on training each.

`python -m tests.storage.specimens FOLDER` stores them with the fastdl that it imports, together
with the results of going on. The folder `format_1` was written this way by release 0.1.0.
"""

import pickle
import signal
import sys
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import fastdl
from fastdl import schedules

X = np.sin(np.arange(120.0) ** 2).reshape(40, 3)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
LABELS = np.array(["ant", "bee", "cat"])[X.argmax(axis=1)]
PRICES = 200 + 50 * X[:, 0]


def step_optimizer(pair):
    params, optimizer = pair
    optimizer.step({"W": X[:2], "b": [X[2]]})
    return [params["W"].copy(), params["b"][0].copy()]


def new_optimizer(kind, **options):
    params = {"W": np.ones((2, 3), np.float32, order="F"), "b": [np.ones(3)]}
    lr = schedules.warmup(schedules.cosine(0.1, 9), 2)
    return params, kind(params, lr, weight_decay={"W": 0.1, "b": 0}, **options)


def step_layer(pair):
    layer, optimizer = pair
    layer.forward(X, training=True)
    layer.backward(X[::-1])
    optimizer.step(layer.grads)
    return [layer.forward(X, training=False)]


def with_optimizer(layer):
    return layer, fastdl.SGD(layer.params, 0.01, momentum=0.5)


def step_caffe_batchnorm(layer):
    layer.forward(X, training=True)
    return [layer.forward(X, training=False)]


def step_average(average):
    average.update({"W": X[average.steps].astype(np.float32), "loss": average.steps})
    return list(average.value.values())


def step_standardizer(scaler):
    return [scaler.partial_fit(X[scaler.count :][:9]).transform(X)]


def growing_batch():
    decay = schedules.exponential(0.01, 0.5, 5)
    return schedules.grow_batch(decay, batch_size=8, max_batch_size=16, num_samples=40)


def new_batches():
    return fastdl.Batches(X.T, LABELS, axis=(1, 0), batch_size=growing_batch()[1], seed=2**70)


def every_schedule():
    decays = (schedules.inverse_time, schedules.exponential, schedules.natural_exp)
    return [
        *(decay(0.1, 0.5, 3) for decay in decays),
        schedules.polynomial(0.1, 4, cycle=True),
        schedules.piecewise([2], [0.1, 0.2]),
        schedules.warmup(schedules.cosine(0.1, 9), 2),
        *growing_batch(),
    ]


def public_names():
    named = [getattr(fastdl, name) for name in fastdl.__all__]
    return [each for each in named if callable(each)] + [fastdl.init.he, fastdl.mlp.History]


def new_network(**settings):
    return fastdl.MLP((4,), **{"batch_size": 8, "seed": 0, "dtype": float} | settings)


def interrupted_network():
    def rate(step):
        if step == 6:
            signal.raise_signal(signal.SIGINT)
        return 0.01

    net = new_network(lr=rate, dropout=0.2)
    try:
        net.fit(X, LABELS, 2)
    except KeyboardInterrupt:
        net.lr = 0.01
    return net


def fit_network(X, y, method):
    def go_on(net):
        net.fit(X, y, 1)
        return [getattr(net, method)(X), net.history.batch_cost, net.history.steps]

    return go_on


def new_estimator(kind, **settings):
    from fastdl import sklearn

    settings |= {"hidden_layer_sizes": 4, "batch_size": 8, "random_state": 0, "max_iter": 2}
    return getattr(sklearn, kind)(**settings)


def fit_estimator(fit, y, method, **arguments):
    def go_on(model):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Stochastic Optimizer")
            getattr(model, fit)(X, y, **arguments)
        return [getattr(model, method)(X), model.loss_curve_]

    return go_on


def new_pytorch_model(kind, **options):
    import torch

    import fastdl.torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 4, bias=False), fastdl.torch.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    model = fastdl.torch.convert_batchnorm(torch.nn.Sequential(*layers).double())
    return model, getattr(fastdl.torch, kind)(model.parameters(), lr=0.1, **options)


def step_pytorch_model(pair):
    import torch

    model, optimizer = pair
    rows = torch.from_numpy(np.tile(X, (500, 1)))
    optimizer.zero_grad()
    (model(rows) - rows[:, :1]).square().mean().backward()
    optimizer.step()
    return [model[0].weight.detach().numpy().copy(), model[1].running_var.numpy().copy()]


# Each name has a function that makes the object, and one that trains it a little more.
OBJECTS = {
    "sgd": (lambda: new_optimizer(fastdl.SGD, momentum=0.9), step_optimizer),
    "momentum": (lambda: new_optimizer(fastdl.Momentum), step_optimizer),
    "rmsprop": (lambda: new_optimizer(fastdl.RMSprop, centered=True), step_optimizer),
    "adam": (lambda: new_optimizer(fastdl.Adam, amsgrad=True), step_optimizer),
    "adamw": (lambda: new_optimizer(fastdl.AdamW, max_grad_norm=1), step_optimizer),
    "ema": (lambda: fastdl.EMA(0.999), step_average),
    "batchnorm": (lambda: with_optimizer(fastdl.BatchNorm(3, relu=True)), step_layer),
    "caffe_scale": (lambda: with_optimizer(fastdl.caffe.Scale(3, bias_term=True)), step_layer),
    "caffe_batchnorm": (lambda: fastdl.caffe.BatchNorm(3), step_caffe_batchnorm),
    "standardizer": (fastdl.Standardizer, step_standardizer),
    "batches": (new_batches, lambda batches: [next(iter(batches))[0]]),
    "schedules": (every_schedule, lambda rates: [[rate(k) for k in range(9)] for rate in rates]),
    "public_names": (public_names, lambda named: [[each in public_names() for each in named]]),
    "history": (lambda: new_network().fit(X, LABELS, 1).history, lambda history: [history.cost]),
}
NETWORKS = {
    "classifier": (
        lambda: new_network(lr=growing_batch()[0], batch_size=growing_batch()[1], l2=0.1),
        fit_network(FRAME, LABELS.astype(object), "predict_proba"),
    ),
    "regression": (lambda: new_network(loss="mse"), fit_network(X, PRICES, "predict")),
    "poisson": (
        lambda: new_network(loss="poisson", batchnorm="after", optimizer="rmsprop"),
        fit_network(X, PRICES[:, None], "predict"),
    ),
    "multilabel": (
        lambda: new_network(loss="binary_cross_entropy", batchnorm=None, standardize=False),
        fit_network(X, X > 0, "predict_proba"),
    ),
}
# These are stored as they are made, without being trained first.
UNFINISHED_NETWORKS = {
    "unfitted": (new_network, fit_network(X, LABELS, "predict_proba")),
    "interrupted": (interrupted_network, fit_network(X, LABELS, "predict_proba")),
}
ESTIMATORS = {
    "sklearn_classifier": (
        lambda: new_estimator("MLPClassifier", batchnorm="before"),
        fit_estimator("partial_fit", LABELS, "predict_proba", classes=np.unique(LABELS)),
    ),
    "sklearn_regressor": (
        lambda: new_estimator("MLPRegressor", solver="sgd", warm_start=True),
        fit_estimator("fit", X[:, 0], "predict"),
    ),
}
PYTORCH_MODELS = {
    "torch_adamw": (lambda: new_pytorch_model("AdamW"), step_pytorch_model),
    "torch_sgd": (lambda: new_pytorch_model("SGD", momentum=0.9), step_pytorch_model),
}
SPECIMENS = OBJECTS | NETWORKS | UNFINISHED_NETWORKS | ESTIMATORS | PYTORCH_MODELS


def trained(name):
    make, go_on = SPECIMENS[name]
    specimen = make()
    if name not in UNFINISHED_NETWORKS:
        go_on(specimen)
    return specimen


def store(folder):
    results = {}
    for name, (_, go_on) in SPECIMENS.items():
        specimen = trained(name)
        pickled = pickle.dumps(specimen)
        (folder / f"{name}.pickle").write_bytes(pickled)
        if isinstance(specimen, fastdl.MLP):
            specimen.save(folder / f"{name}.npz")
        if name in ("adam", "batchnorm", "classifier"):
            joblib.dump(specimen, folder / f"{name}.joblib")
        results[name] = [np.array(each) for each in go_on(pickle.loads(pickled))]
    fastdl.save(folder / "results.npz", results)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
