"""Results that are in range are right, however far the steps on the way are out of range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdl
from fastdl import caffe, reference
from tests.checks import assert_same_bits
from tests.norm.oracle import assert_within_bounds, problem

FEATURES = 6


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_frozen_dx_does_not_depend_on_x(bad, isa, dtype):
    x, ones = np.array([[1], [bad], [2]], dtype), np.ones((3, 1), dtype)
    _, saved = fastdl.batchnorm_forward(x, mean=[0], var=[1], eps=0)
    assert_same_bits(fastdl.batchnorm_backward(ones, saved)[0], ones)
    norm = caffe.BatchNorm(1, eps=0)
    norm.blobs = [[0], [1], [1]]
    for layer in (norm, caffe.Scale(1)):
        layer.forward(x, training=False)
        assert_same_bits(layer.backward(ones), ones)


@pytest.mark.parametrize("shape", [(50, 3), (2, 3, 40), (60_000, 3)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "x_size", "gamma_size", "dy_size"),
    [
        ("f4", 1e3, 1, 1e35),
        ("f4", 1e10, 1e10, 1e30),
        ("f4", 1e-5, 1e10, 1e-37),
        ("f4", 1e3, 1e10, 1e-37),
        ("f4", 1e-20, 1e-20, 1e-30),
        ("f8", 1e30, 1, 1e300),
        ("f8", 1e-30, 1, 1e-300),
    ],
)
def test_dy_near_the_limits_of_its_dtype(shape, dtype, x_size, gamma_size, dy_size, isa, rng):
    x, gamma, beta, dy = problem(rng, shape, float)
    arrays = x * x_size, gamma * gamma_size, beta * gamma_size, dy * dy_size
    assert_within_bounds(*(array.astype(dtype) for array in arrays), eps=0, relu=len(shape) == 3)


@pytest.mark.parametrize("shape", [(60_000, 3), (3, 70, 5000)], ids=str)
def test_an_extreme_feature_works_in_place_and_leaves_the_others_alone(shape, threads, rng):
    x, gamma, beta, dy = problem(rng, shape, np.float32)
    _, saved = fastdl.batchnorm_forward(x, gamma, beta)
    expected, *_ = fastdl.batchnorm_backward(dy, saved)
    dy[:, 1] *= 2.0**116
    fastdl.batchnorm_backward(dy, saved, out=dy)
    assert_allclose(dy[:, 1] / 2.0**116, expected[:, 1], atol=1e-5)
    assert_same_bits(np.delete(dy, 1, axis=1), np.delete(expected, 1, axis=1))


def test_standardizing_and_folding_near_the_limits():
    scaler = fastdl.Standardizer().fit([[-1e39], [1e39]])
    assert_allclose(scaler.inverse_transform(np.float32([[0], [0.25]])), [[0], [2.5e38]], 1e-6)
    layer = fastdl.BatchNorm(1, eps=0)
    layer.gamma, layer.running_var = [1e-20], [1e-20]
    weight, _ = fastdl.fold_batchnorm(np.float32([[1e35]]), None, layer, layout="in_out")
    assert_allclose(weight, 1e25, rtol=1e-6)


def wild_values(rng, shape, dtype):
    """Each feature has its own magnitude, from the whole range, and some values are special."""
    limits = np.finfo(dtype)
    exponents = rng.integers(limits.minexp - 20, limits.maxexp, FEATURES)
    exponents *= rng.integers(2, size=FEATURES)
    values = np.ldexp(rng.uniform(-1, 1, shape), exponents).astype(dtype)
    special = rng.random(shape) < 0.2 * FEATURES / values.size
    choices = [np.inf, -np.inf, np.nan, 0, 0.9 * limits.max, -0.9 * limits.max, limits.tiny]
    values[special] = rng.choice(choices, special.sum())
    return values


@pytest.mark.parametrize("frozen", [False, True])
@np.errstate(all="ignore")
def test_results_are_finite_wherever_the_reference_is(frozen, isa, rng):
    # float32 only: in float64 the reference's own steps leave the range.
    for trial in range(400):
        x, dy = (wild_values(rng, (7, FEATURES), np.float32) for _ in range(2))
        gamma, beta, mean, var = (wild_values(rng, FEATURES, np.float32) for _ in range(4))
        options = {"eps": [0, 1e-5, 1e-60][trial % 3], "relu": trial % 2 == 0}
        if frozen:
            options |= {"mean": mean, "var": abs(var)}
        results = []
        for module in (fastdl, reference):
            y, saved = module.batchnorm_forward(x, gamma, beta, **options)
            results.append([y, *module.batchnorm_backward(dy, saved)])
        for actual, expected in zip(*results, strict=True):
            assert np.isfinite(actual[np.isfinite(expected)]).all(), trial
