"""The mathematics, which the reference and the kernels must both obey."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdl
from fastdl import reference
from tests.norm.oracle import problem

both = pytest.mark.parametrize("module", [reference, fastdl], ids=["reference", "kernels"])


@both
def test_the_textbook_formula(module, rng):
    x, gamma, beta, _ = problem(rng, (6, 5, 4), float, axis=2)
    y, saved = module.batchnorm_forward(x, gamma, beta, axis=2, eps=0.1)
    mean = x.sum((0, 1)) / 30
    var = ((x - mean) ** 2).sum((0, 1)) / 30
    assert_allclose([saved.mean, saved.var], [mean, var], rtol=1e-14)
    assert_allclose(y, gamma * (x - mean) / (var + 0.1) ** 0.5 + beta, atol=1e-13)
    again = module.batchnorm_inference(x, gamma, beta, mean, var, axis=2, eps=0.1, relu=True)
    assert_allclose(again, np.maximum(y, 0), atol=1e-13)


@both
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("frozen", [{}, {"mean": [1, 2, 3], "var": [4, 5, 6]}])
def test_gradients_are_finite_differences(module, relu, frozen, rng):
    *inputs, dy = problem(rng, (4, 3, 2), float)

    def forward():
        return module.batchnorm_forward(*inputs, relu=relu, **frozen)

    for array, gradient in zip(inputs, module.batchnorm_backward(dy, forward()[1]), strict=True):
        for index in np.ndindex(array.shape):
            losses = []
            for nudge in (1e-6, -2e-6, 1e-6):
                array[index] += nudge
                losses.append((forward()[0] * dy).sum())
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-7)


@both
def test_the_defaults_standardize(module, rng):
    y, _ = module.batchnorm_forward(problem(rng, (50, 4), float)[0], eps=0)
    assert_allclose([y.mean(0), y.var(0)], [[0] * 4, [1] * 4], atol=1e-13)


@both
def test_gamma_and_beta_can_give_x_back(module, rng):
    x = problem(rng, (50, 4), float)[0]
    y, _ = module.batchnorm_forward(x, np.sqrt(x.var(0) + 1e-5), x.mean(0))
    assert_allclose(y, x, atol=1e-13)


@both
def test_the_scale_of_the_weights_and_a_bias_cancel(module, rng):
    x, W, dy = rng.normal(size=(20, 5)), rng.normal(size=(5, 3)), rng.normal(size=(20, 3))

    def layer(weights, bias):
        y, saved = module.batchnorm_forward(x @ weights + bias, eps=1e-30)
        dz = module.batchnorm_backward(dy, saved)[0]
        assert_allclose(dz.sum(0), 0, atol=1e-13)
        return y, dz @ weights.T, x.T @ dz

    plain, scaled = layer(W, 0), layer(7 * W, [1, -2, 3])
    for expected, actual, factor in zip(plain, scaled, (1, 1, 7), strict=True):
        assert_allclose(actual * factor, expected, atol=1e-13)


@both
def test_frozen_statistics(module):
    _, saved = module.batchnorm_forward(np.float32([[1], [3]]), [2.0], mean=[0], var=[4])
    dx, dgamma, dbeta = module.batchnorm_backward([[1], [1]], saved)
    assert_allclose([*dx.ravel(), *dgamma, *dbeta], [1, 1, 2, 2], rtol=1e-5)


@both
def test_results_take_the_form_of_their_arrays(module, rng):
    x = np.asfortranarray(rng.normal(size=(2, 3, 4)), np.float32)
    y, saved = module.batchnorm_forward(x, np.ones((1, 3, 1)), np.zeros(3, np.float32))
    results = [y, saved.mean, *module.batchnorm_backward(np.ones(x.shape), saved)]
    assert [(array.shape, array.dtype.char) for array in results] == [
        (x.shape, "f"), ((3,), "d"), (x.shape, "f"), ((1, 3, 1), "d"), ((3,), "f"),
    ]  # fmt: skip
    assert y.strides == results[2].strides == x.strides


@both
@pytest.mark.parametrize(("given", "computed"), [("u1", "f"), ("f2", "f"), ("?", "f"), ("i8", "d")])
def test_other_dtypes_are_converted(module, given, computed):
    y, _ = module.batchnorm_forward(np.array([[0], [1]], given), eps=0)
    assert (y.tolist(), y.dtype.char) == ([[-1], [1]], computed)
