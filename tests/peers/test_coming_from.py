"""Runs the rows of docs/coming-from.md, as they are written there."""

import re

import jax
import keras
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.neural_network import MLPRegressor

import fastdl
from tests.checks import ROOT

keras.config.set_floatx("float64")
RNG = np.random.default_rng(0)
START = RNG.standard_normal(60)
GRADS = RNG.standard_normal((12, 60)) * np.logspace(-10, 0, 60)
RATES = [2.0 ** -(3 + step % 4) for step in range(12)]


def rows(heading):
    page = (ROOT / "docs" / "coming-from.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    found = re.findall(r"^\| `([^`]*)` \| `([^`]*)` \|$", section, re.MULTILINE)
    assert found
    return pytest.mark.parametrize(("theirs", "ours"), found)


def assert_same_path(ours, path, rtol=1e-9):
    param = START.copy()
    optimizer = eval(ours, vars(fastdl) | {"p": param, "lr": RATES.__getitem__})
    for grad, expected in zip(GRADS, path, strict=True):
        optimizer.step(grad)
        assert_allclose(param - START, np.array(expected) - START, rtol=rtol, atol=1e-15)


@rows("PyTorch")
def test_pytorch(theirs, ours):
    param, path = torch.tensor(START), []
    optimizer = eval(theirs, vars(torch.optim) | {"p": [param], "lr": 1.0})
    for grad, optimizer.param_groups[0]["lr"] in zip(GRADS, RATES, strict=True):
        param.grad = torch.tensor(grad)
        optimizer.step()
        path.append(param.numpy().copy())
    assert_same_path(ours, path)


@pytest.fixture(autouse=True)
def _float64_in_jax():
    with jax.enable_x64():
        yield


@rows("optax")
def test_optax(theirs, ours):
    optimizer = eval(theirs, vars(optax) | {"lr": lambda step: jax.numpy.array(RATES)[step]})
    path = [jax.numpy.array(START)]
    state = optimizer.init(path[0])
    for grad in GRADS:
        move, state = optimizer.update(grad, state, path[-1])
        path.append(path[-1] + move)
    assert_same_path(ours, path[1:])


@rows("Keras")
def test_keras(theirs, ours):
    param, path = keras.Variable(START, dtype="float64"), []
    optimizer = eval(theirs, vars(keras.optimizers) | {"lr": 1.0})
    for grad, optimizer.learning_rate in zip(GRADS, RATES, strict=True):
        optimizer.apply([jax.numpy.array(grad)], [param])
        path.append(param.numpy())
    assert_same_path(ours, path)


@rows("scikit-learn")
def test_scikit_learn(theirs, ours):
    estimator = eval(f"MLPRegressor({theirs})", {"MLPRegressor": MLPRegressor})
    fitted = estimator.partial_fit([[0.0]], [0.0])._optimizer
    kind, param, path = type(fitted), START.copy(), []
    names = kind.__init__.__code__.co_varnames[2 : kind.__init__.__code__.co_argcount]
    optimizer = kind([param], **{name: getattr(fitted, name) for name in names})
    for grad, rate in zip(GRADS, RATES, strict=True):
        optimizer.learning_rate = optimizer.learning_rate_init = rate
        optimizer.update_params([param], [grad])
        path.append(param.copy())
    assert_same_path(ours, path)


class TorchLayer:
    def __init__(self, layer, gamma, beta):
        self.layer = layer.double()
        layer.weight.data, layer.bias.data = torch.tensor(gamma), torch.tensor(beta)

    def train(self, x, dy):
        x = torch.tensor(x, requires_grad=True)
        y = self.layer(x)
        grads = torch.autograd.grad(y, [x, *self.layer.parameters()], torch.tensor(dy))
        results = y, *grads, self.layer.running_mean, self.layer.running_var
        return [each.detach().numpy() for each in results]

    def infer(self, x):
        return self.layer.eval()(torch.tensor(x)).detach().numpy()


class KerasLayer:
    def __init__(self, layer, gamma, beta):
        self.layer, self.affine = layer, [gamma, beta]
        layer.build((None, None, None, len(gamma)))
        self.running = [variable.value for variable in layer.non_trainable_variables]

    def train(self, x, dy):
        def forward(x, affine):
            return self.layer.stateless_call(affine, self.running, x, training=True)

        y, pull_back, self.running = jax.vjp(forward, x, self.affine, has_aux=True)
        dx, affine_grads = pull_back(dy.astype(y.dtype))
        return [y, dx, *affine_grads, *self.running]

    def infer(self, x):
        return self.layer.stateless_call(self.affine, self.running, x)[0]


@rows("BatchNorm")
def test_batchnorm(theirs, ours, rng):
    is_torch = theirs.startswith("torch")
    layer = eval(ours[:-1] + ", dtype=float)", vars(fastdl) | {"C": 5})
    layer.gamma, layer.beta = affine = rng.normal(size=(2, 5))
    framework = eval(theirs, {"torch": torch, "keras": keras, "C": 5})
    peer = (TorchLayer if is_torch else KerasLayer)(framework, *affine)
    tolerance = 1e-12 if is_torch else 1e-5  # Keras takes the statistics in float32.
    for size in (4, 2, 3):
        x, dy = rng.normal(1, 2, (2, size, 5, 3, 5))
        y, dx = layer.forward(x, training=True), layer.backward(dy)
        results = y, dx, layer.dgamma, layer.dbeta, layer.running_mean, layer.running_var
        for actual, expected in zip(results, peer.train(x, dy), strict=True):
            assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    assert_allclose(layer.forward(x, training=False), peer.infer(x), rtol=tolerance, atol=tolerance)
