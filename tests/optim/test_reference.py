"""The reference against the formulas as papers print them, in float64."""

import inspect

import numpy as np
import pytest

import fastdl
from fastdl import reference
from tests.optim.table import SHARED_OPTIONS, every_form


def sgd(s, g, lr, t, momentum=0, dampening=0, nesterov=False, lr_in_velocity=False):
    if lr_in_velocity:
        s["u"] = momentum * s["u"] + lr * g
        return momentum * s["u"] + lr * g if nesterov else s["u"]
    s["v"] = g if t == 1 else momentum * s["v"] + (1 - dampening) * g
    return lr * (g + momentum * s["v"] if nesterov else s["v"])


def momentum(s, g, lr, t):
    s["v"] = 0.9 * s["v"] + 0.1 * g
    return lr * s["v"]


def rmsprop(
    s, g, lr, t, eps=1e-8, eps_inside_root=True, centered=False, momentum=0, lr_in_velocity=False
):
    s["s"], s["a"] = 0.9 * s["s"] + 0.1 * g**2, 0.9 * s["a"] + 0.1 * g
    second_moment = s["s"] - centered * s["a"] ** 2
    scaled = g / ((second_moment + eps) ** 0.5 if eps_inside_root else second_moment**0.5 + eps)
    s["u"] = momentum * s["u"] + (lr * scaled if lr_in_velocity else scaled)
    return s["u"] if lr_in_velocity else lr * s["u"]


def adam(s, g, lr, t, beta2=0.999, eps=1e-8, amsgrad=False, eps_before_correction=False):
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, beta2 * s["v"] + (1 - beta2) * g**2
    s["u"] = np.maximum(s["u"], s["v"]) if amsgrad else s["v"]
    c1, c2 = 1 - 0.9**t, 1 - beta2**t
    if eps_before_correction:
        return lr * c2**0.5 / c1 * s["m"] / (s["u"] ** 0.5 + eps)
    return lr * (s["m"] / c1) / ((s["u"] / c2) ** 0.5 + eps)


MOVES = {"SGD": sgd, "Momentum": momentum, "RMSprop": rmsprop, "Adam": adam}


@every_form
@pytest.mark.parametrize("shared", SHARED_OPTIONS)
def test_follows_the_textbook(form, shared, rng):
    param = rng.standard_normal(40)
    expected, state, textbook = param.copy(), form.zeros(param), dict.fromkeys("amsuv", 0)
    decay = shared.get("weight_decay", 0)
    for step in range(1, 13):
        grad, lr = rng.standard_normal(40) * np.logspace(-9, 1, 40), 0.1 / step
        form.update(reference, param, grad, state, step, lr, **shared)
        grad = -grad if shared.get("maximize") else grad
        if shared.get("decoupled_decay"):
            expected *= 1 - lr * decay
        else:
            grad = grad + decay * expected
        expected -= MOVES[form.kind](textbook, grad, lr, step, **form.options)
    np.testing.assert_allclose(param, expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("name", sorted(set(reference.__all__) - {"training_step"}))
def test_signature_is_the_kernels(name):
    assert inspect.signature(getattr(reference, name)) == inspect.signature(getattr(fastdl, name))
