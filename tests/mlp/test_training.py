"""What a fit computes, and the settings that steer it."""

import copy
import io

import matplotlib.figure
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastdl
from fastdl import MLP, schedules
from tests.checks import assert_same_bits, peak_allocation
from tests.mlp.networks import LABELS, RNG, X, assert_same_run, small


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batchnorm": "after", "activation": "tanh", "dropout": 0.1, "optimizer": "rmsprop"},
        {
            "batchnorm": None,
            "optimizer": "momentum",
            "lr": 0.3,
            "l2": 0.01,
            "init": "glorot_uniform",
        },
        {"activation": "sigmoid", "optimizer": "adamw", "lr": 0.01, "dtype": float},
        {"batchnorm": False, "batch_size": 1, "optimizer": "sgd", "lr": 0.01},
        {"batch_size": None, "lr": 0.03},
    ],
    ids=str,
)
def test_learns_handwritten_digits(settings):
    X, y = fastdl.shuffle(*load_digits(return_X_y=True), seed=0)
    epochs = {1: 5, None: 60}.get(settings.get("batch_size", 32), 25)
    net = MLP(64, **{"batch_size": 32, "seed": 0} | settings).fit(X[400:], y[400:], epochs)
    assert (net.predict(X[:400]) == y[:400]).mean() == net.evaluate(X[:400], y[:400])[1] > 0.95
    assert (net.classes[net.predict_proba(X).argmax(1)] == net.predict(X)).all()


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        ("squared_error", X[:, 0] - 2 * X[:, 1]),
        ("mse", X[:, :1]),
        ("squared_error", X[:, :3] + 1),
        ("poisson", np.exp(X[:, 0] / 2)),
        ("binary_cross_entropy", (X[:, :2] > 0).astype(int)),
    ],
)
def test_other_losses(loss, y):
    net = MLP((), loss=loss, lr=schedules.cosine(0.3, 600), batch_size=None, seed=0).fit(X, y, 600)
    assert net.predict(X).shape == y.shape
    assert_allclose(net.predict(X), y, atol=0.01)


def test_the_cost_and_the_step_include_l2_over_the_batchs_weight():
    weights = RNG.random(100)
    net = MLP(
        (),
        loss="mse",
        l2=3,
        optimizer="sgd",
        lr=0.1,
        batch_size=None,
        standardize=False,
        dtype=float,
    )
    net.fit(X, X[:, 0], 0).params["biases"][0][...] = 0.5
    W, total = net.params["weights"][0][:, 0].copy(), weights.sum()
    net.fit(X, X[:, 0], 1, sample_weight=weights)
    error = X @ W + 0.5 - X[:, 0]
    assert net.history.batch_cost == [pytest.approx((weights @ error**2 + 3 * W @ W) / 2 / total)]
    assert_allclose(net.params["weights"][0][:, 0], W - 0.1 * (weights * error @ X + 3 * W) / total)
    assert_allclose(net.params["biases"][0], 0.5 - 0.1 * weights @ error / total)


def test_a_growing_batch_keeps_the_first_decay():
    net = MLP(
        (),
        loss="mse",
        l2=2,
        optimizer="sgd",
        lr=1,
        batch_size=lambda epoch: 4 << epoch,
        standardize=False,
    )
    start = net.fit(np.zeros((8, 1)), np.zeros(8), 0).params["weights"][0].copy()
    net.fit(np.zeros((8, 1)), np.zeros(8), 2)
    assert (net.history.steps, net.params["weights"][0]) == ([2, 3], start / 8)


def test_a_batch_of_no_weight_is_skipped():
    net = small(batchnorm=None).fit(X, LABELS, 2, sample_weight=np.arange(100) == 7)
    assert net.history.steps == [1, 2]


def test_a_lone_last_row_shares_the_batch_before_it():
    lone, targets = fastdl.permutation(33, 0)[-1], np.zeros(33)
    targets[lone] = 1000
    cost = small(loss="mse", standardize=False).fit(X[:33], targets, 1).history.batch_cost[-1]
    assert cost == pytest.approx(1000**2 / 2 / 8, rel=0.02)
    assert small(batch_size=2).fit(X[:5], LABELS[:5], 1).history.steps == [2]


def test_a_growing_batch_and_its_rate_count_the_same_steps():
    halving = schedules.exponential(0.08, 0.5, decay_steps=3)
    lr, size = schedules.grow_batch(halving, batch_size=16, max_batch_size=16, num_samples=33)
    steps = small(lr=lr, batch_size=size).fit(X[:33], LABELS[:33], 3).history.steps
    assert [lr(end - 1) for end in steps] == pytest.approx([0.08, 0.04, 0.02])
    assert [lr(end) for end in steps] == pytest.approx([0.04, 0.02, 0.01])


def test_the_step_of_an_optimizer_subclass_runs():
    class Counting(fastdl.Adam):
        def step(self, grads):
            seen.append(self.steps)
            super().step(grads)

    seen = []
    actual, expected = (small(optimizer=k, l2=0.5).fit(X, LABELS, 1) for k in (Counting, "adam"))
    assert seen == list(range(7))
    assert actual.history.batch_cost == expected.history.batch_cost


def test_a_callback_can_adjust_and_stop():
    def callback(net):
        net.lr = 0
        weights.append(net.params["weights"][0].copy())
        return len(weights) == 2

    weights = []
    assert len(small().fit(X, LABELS, 9, callback=callback).history.cost) == 2
    assert_same_bits(*weights)
    with pytest.raises(AttributeError, match="fixed"):
        small().activation = "tanh"


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_shows_on_a_terminal(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    small().fit(X, LABELS, 2)
    assert ("100%" in screen.getvalue()) == terminal


def test_the_history_plots_itself():
    history = small().fit(X, LABELS, 2, validation_data=(X, LABELS)).history
    lines = history.plot(matplotlib.figure.Figure().subplots()).lines
    expected = [history.batch_cost, history.cost, history.validation_loss]
    assert [list(line.get_ydata()) for line in lines] == expected


def test_prediction_runs_in_bounded_memory():
    net, many = MLP(500, seed=0).fit(X, LABELS, 0), np.zeros((100_000, 5), np.uint8)
    assert peak_allocation(lambda: net.predict_proba(many)) < 8_000_000
    assert net.predict(many[:0]).shape == (0,)


@pytest.mark.parametrize("batchnorm", ["before", None])
def test_divergence_names_the_step_and_a_remedy(batchnorm):
    with pytest.raises(
        fastdl.DivergenceError, match=r"diverged at step \d+.*smaller learning rate"
    ):
        small(loss="mse", optimizer="sgd", lr=1e6, batchnorm=batchnorm).fit(X, X[:, 0])


@pytest.mark.parametrize("name", ["loss", "activation", "batchnorm", "init", "optimizer", "hidden"])
def test_bad_settings_are_named(name):
    with pytest.raises((TypeError, ValueError), match=name):
        MLP(**{name: "other"})


def test_a_callback_can_replace_an_array_and_return_anything():
    def replace(net):
        net.params["weights"][0] = net.params["weights"][0].copy()
        return "not True"

    assert_same_run(small().fit(X, LABELS, 3, callback=replace), small().fit(X, LABELS, 3))


def test_an_optimizer_of_other_containers_is_refused():
    with pytest.raises(TypeError, match="very params"):
        small(optimizer=lambda params, rate: fastdl.Adam(copy.copy(params), rate)).fit(X, LABELS)


@pytest.mark.parametrize(
    ("loss", "y", "metric"),
    [("cross_entropy", LABELS, accuracy_score), ("mse", X[:, :2] * [1, 1000], r2_score)],
)
def test_it_can_end_a_pipeline(loss, y, metric):
    pipeline, weights = make_pipeline(StandardScaler(), small(loss=loss)), RNG.random(100)
    with pytest.raises(NotFittedError):
        pipeline.predict(X)
    expected = metric(y, pipeline.fit(X, y).predict(X), sample_weight=weights)
    assert pipeline.score(X, y, sample_weight=weights) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TypeError, match=r"use fastdl\.sklearn"):
        cross_val_score(pipeline, X, y)
