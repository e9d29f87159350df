"""At its defaults, a regression is equally good in any units of y."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

from fastdl import MLP
from tests.checks import assert_same_bits
from tests.mlp.networks import small, through_a_file

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2000, 4))
Y = X[:, 0] + np.sin(2 * X[:, 1])


def r_squared(y, **settings):
    net = MLP(seed=0, **settings).fit(X[400:], y[400:])
    return metrics.r2_score(y[:400], net.predict(X[:400]), multioutput="raw_values")


@pytest.mark.parametrize(
    ("offset", "scale"), [(1e6, 1e5), (0, 1e-6), (2e5, 5e4), (1.7e9, 10), (0, 1e-60), (0, 1e60)]
)
def test_squared_error_in_any_units(offset, scale):
    expected = r_squared(Y, loss="mse")
    assert expected > 0.95
    assert r_squared(offset + scale * Y, loss="mse") == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    "y",
    [np.exp(Y / 2), 1e-6 * np.exp(Y / 2), 1e6 * np.exp(Y / 2), 1e6 + 1e5 * Y, 1e6 + 1e2 * Y],
    ids=["near 1", "tiny", "huge", "prices", "nearly constant"],
)
def test_poisson_in_any_units(y):
    assert r_squared(y, loss="poisson") > 0.9


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_targets_in_different_units_are_all_learned(loss):
    y = np.stack([1e6 + 1e5 * Y, 1e-6 * np.exp(X[:, 2] / 3)], axis=1)
    assert r_squared(y, loss=loss).min() > 0.9


@pytest.mark.parametrize(
    ("loss", "deviance"),
    [("mse", metrics.mean_squared_error), ("poisson", metrics.mean_poisson_deviance)],
)
def test_losses_are_reported_in_the_units_of_y(loss, deviance):
    y, weights = np.stack([1e6 + 1e5 * Y, np.exp(Y)], axis=1), RNG.random(len(Y))
    net = small(loss=loss, batchnorm=None, batch_size=None, dtype=float)
    predictions = net.fit(X, y, 0, sample_weight=weights).predict(X)
    expected = sum(deviance(y[:, k], predictions[:, k], sample_weight=weights) for k in (0, 1)) / 2
    assert net.evaluate(X, y, weights)[0] == pytest.approx(expected, rel=1e-9)
    net.fit(X, y, 1, sample_weight=weights, validation_data=(X, y, weights))
    assert net.history.cost == [pytest.approx(expected, rel=1e-9)]
    assert net.history.validation_loss == [net.evaluate(X, y, weights)[0]]


@pytest.mark.parametrize(("loss", "power"), [("mse", 2), ("poisson", 1)])
def test_the_penalty_scales_with_the_loss(loss, power):
    plain, scaled = (
        small(loss=loss, l2=30, dtype=float).fit(X, factor * (9 + Y), 1) for factor in (1, 1000)
    )
    assert_allclose(scaled.history.batch_cost, np.multiply(plain.history.batch_cost, 1000**power))


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_the_first_fits_scale_is_kept_and_saved(loss, tmp_path):
    net = small(loss=loss).fit(X, 1e6 + 1e5 * Y, 1)
    before = net.predict(X)
    assert before.dtype == np.float32
    assert_same_bits(through_a_file(net.fit(X, Y + 9, 0), tmp_path / "net").predict(X), before)


def test_rows_of_weight_0_do_not_set_the_scale():
    weights = np.arange(len(Y)) > 0
    nets = [
        small(loss="mse").fit(X, y, 1, sample_weight=weights)
        for y in (Y, np.where(weights, Y, 1e9))
    ]
    assert_same_bits(*(net.predict(X) for net in nets))


@pytest.mark.parametrize(("loss", "value"), [("mse", 2e5), ("poisson", 2e5), ("poisson", 0)])
def test_a_constant_target(loss, value):
    net = MLP(loss=loss, seed=0).fit(X, np.full(len(X), value))
    assert_allclose(net.predict(X), value, atol=1)
