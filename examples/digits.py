"""Trains a small BatchNorm network on handwritten digits with a hand-written NumPy loop.

The same loop runs twice: on the NumPy reference, and on the compiled kernels. The data is the
UCI digits set of Alpaydin and Kaynak, which ships with scikit-learn.
"""

import time
from types import ModuleType

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import fastdl

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]

HIDDEN, BATCH_SIZE, EPOCHS, HELD_OUT = 128, 64, 30, 450


def train(kernels: ModuleType, X: Floats, y: Labels) -> dict[str, Floats]:
    rng = np.random.default_rng(0)
    params = {
        "W1": fastdl.init.he((X.shape[1], HIDDEN), layout="in_out", rng=rng),
        "gamma": np.ones(HIDDEN, np.float32),
        "beta": np.zeros(HIDDEN, np.float32),
        "W2": fastdl.init.xavier((HIDDEN, 10), layout="in_out", rng=rng),
        "b2": np.zeros(10, np.float32),
    }
    moments = {name: (np.zeros_like(w), np.zeros_like(w)) for name, w in params.items()}
    rate, step = fastdl.schedules.cosine(0.01, EPOCHS * (len(X) // BATCH_SIZE)), 0
    for epoch in range(EPOCHS):
        order = kernels.permutation(len(X), seed=epoch)
        for rows in np.array_split(order, len(X) // BATCH_SIZE):
            xb, yb = kernels.take(X, rows), kernels.take(y, rows)
            z = xb @ params["W1"]
            h, saved = kernels.batchnorm_forward(z, params["gamma"], params["beta"], relu=True)
            logits = h @ params["W2"] + params["b2"]

            dlogits = np.exp(logits - logits.max(axis=1, keepdims=True))
            dlogits /= dlogits.sum(axis=1, keepdims=True)
            dlogits[np.arange(len(yb)), yb] -= 1
            dlogits /= len(yb)
            dz, dgamma, dbeta = kernels.batchnorm_backward(dlogits @ params["W2"].T, saved)
            grads = xb.T @ dz, dgamma, dbeta, h.T @ dlogits, dlogits.sum(axis=0)

            step += 1
            for name, grad in zip(params, grads, strict=True):
                kernels.adam_update(params[name], grad, *moments[name], step, lr=rate(step - 1))
    _, whole = kernels.batchnorm_forward(X @ params["W1"])
    return params | {"mean": whole.mean, "var": whole.var}


def accuracy(kernels: ModuleType, model: dict[str, Floats], X: Floats, y: Labels) -> float:
    statistics = (model[name] for name in ("gamma", "beta", "mean", "var"))
    h = kernels.batchnorm_inference(X @ model["W1"], *statistics, relu=True)
    return float(np.mean((h @ model["W2"] + model["b2"]).argmax(axis=1) == y))


def main() -> None:
    fastdl.show_config()
    X, y = fastdl.shuffle(*load_digits(return_X_y=True), seed=0)
    X = (X / 16).astype(np.float32)
    for name, kernels in [("NumPy reference", fastdl.reference), ("compiled kernels", fastdl)]:
        start = time.perf_counter()
        model = train(kernels, X[HELD_OUT:], y[HELD_OUT:])
        seconds = time.perf_counter() - start
        score = accuracy(kernels, model, X[:HELD_OUT], y[:HELD_OUT])
        print(f"{name:>16}: {score:.1%} of {HELD_OUT} held-out digits, trained in {seconds:.3f} s")


if __name__ == "__main__":
    main()
