import copy
import functools
import io
import pickle
import signal
from pathlib import Path

import joblib
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_digits

import fastdl
from fastdl import MLP, schedules
from tests import awkward
from tests.checks import assert_same_bits, peak_allocation

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 5)).astype(np.float32)
LABELS = np.array(["cat", "dog", "émeu"])[(X[:, 0] > 0).astype(int) + (X[:, 1] > 0)]


def small(**settings):
    return MLP(**{"hidden": (8, 8), "batch_size": 16, "seed": 0} | settings)


def assert_same_run(actual, expected):
    states = [net.__getstate__() for net in (actual, expected)]
    assert_same_bits(*([state["learned"], state["history"]] for state in states))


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
    cost = small(loss="mse").fit(X[:33], targets, 1).history.batch_cost[-1]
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


def test_a_row_of_weight_0_does_not_make_a_copy_of_the_data():
    data, weights = RNG.random((40_000, 200), np.float32), np.ones(40_000)
    weights[7], net = 0, small()
    fit = functools.partial(net.fit, data, data[:, 0] > 0.5, 0, sample_weight=weights)
    assert peak_allocation(fit) < data.nbytes / 3


def through_a_file(net, path):
    net.save(path)
    return MLP.load(path)


def through_joblib(net, path):
    joblib.dump(net, path)
    return joblib.load(path, mmap_mode="r")


CLONES = {
    "itself": lambda net, _: net,
    "file": through_a_file,
    "joblib": through_joblib,
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "deepcopy": lambda net, _: copy.deepcopy(net),
}


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(object)], ids=["text", "objects"])
def test_two_epochs_a_copy_and_two_more_are_four(clone, labels, tmp_path):
    lr, size = schedules.grow_batch(
        schedules.exponential(0.01, 0.5, 7), batch_size=16, max_batch_size=40, num_samples=100
    )
    optimizer = functools.partial(fastdl.AdamW, amsgrad=True)
    settings = {"lr": lr, "batch_size": size, "dropout": 0.2, "l2": 0.1, "optimizer": optimizer}
    resumed = clone(small(**settings).fit(X, labels, 2), tmp_path / "net").fit(X, labels, 2)
    assert_same_run(resumed, small(**settings).fit(X, labels, 4))


@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
def test_a_copy_keeps_the_memory_order_that_rounding_depends_on(clone, tmp_path):
    net = small().fit(X, LABELS, 1)
    net.params["weights"][1] = net.params["weights"][1].copy("C")
    other = clone(net, tmp_path / "net")
    assert [W.flags.f_contiguous for W in other.params["weights"]] == [True, False, True]
    if other is not net:
        assert_same_run(other.fit(X, LABELS, 1), net.fit(X, LABELS, 1))


def test_format_1_still_opens():
    net = MLP.load(Path(__file__).parent.parent / "storage/format_1/c_ordered_mlp.npz")
    rows = [[0, 1], [2, 5], [4, 4]]
    assert_allclose(net.predict_proba(rows)[:, 0], [0.958433, 0.2692858, 0.3812945], rtol=1e-5)
    assert net.fit(rows, ["a", "b", "a"], 1).history.steps == [1, 2, 3]


def test_a_function_is_refused_before_writing(tmp_path):
    with pytest.raises(TypeError, match="lr is a function"):
        small(lr=lambda step: 0.1).fit(X, LABELS, 1).save(tmp_path / "net")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def ctrl_c_works():
    """A process started in the background inherits a SIGINT that is ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_leaves_a_whole_model(ctrl_c_works):
    def rate(step):
        if step == 10 and not interrupts:
            interrupts.append(signal.raise_signal(signal.SIGINT))
        return 0.01

    interrupts, net, limits = [], small(lr=rate, dropout=0.1), threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, LABELS, 3)
    assert (len(net.history.batch_cost), len(net.history.cost)) == (11, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert threadpoolctl.threadpool_info() == limits
    assert_same_run(
        copy.deepcopy(net).fit(X, LABELS, 2), small(lr=rate, dropout=0.1).fit(X, LABELS, 3)
    )


def test_early_stopping_restores_the_best_weights():
    held_out = X[50:], RNG.permutation(LABELS[50:])
    net = small(lr=0.02).fit(X[:50], LABELS[:50], 99, validation_data=held_out, early_stopping=3)
    losses = net.history.validation_loss
    assert np.argmin(losses) == len(losses) - 4
    assert net.evaluate(*held_out) == (min(losses), net.history.validation_accuracy[-4])


@pytest.mark.parametrize("last_step", [6, 10], ids=["at an epoch's end", "in mid-epoch"])
def test_ctrl_c_with_early_stopping_ends_at_the_best_epoch(last_step, ctrl_c_works):
    def rate(step):
        if step == last_step:
            signal.raise_signal(signal.SIGINT)
        return 0.01

    net = small(lr=rate)
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, LABELS, 5, validation_data=(X, LABELS), early_stopping=3)
    assert [net.evaluate(X, LABELS)[0]] == list(net.history.validation_loss)
    assert net.fit(X, LABELS, 1).history.steps[-1] == last_step + 1 + 7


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


@pytest.mark.parametrize(
    "layout",
    [*awkward.READABLE.values(), np.float64, pd.DataFrame, np.ndarray.tolist, sparse.coo_array],
)
def test_any_layout_trains_the_same(layout):
    expected = small(standardize=False).fit(X, LABELS, 2).predict_proba(X)
    net = small(standardize=False).fit(layout(X), pd.Series(LABELS), 2)
    assert_allclose(net.predict_proba(layout(X)), expected, atol=1e-5)


def test_an_offset_beyond_float32_is_removed_before_narrowing():
    expected = small().fit(X, LABELS, 2).predict_proba(X)
    far = 1e9 + X.astype(float)
    assert_allclose(small().fit(far, LABELS, 2).predict_proba(far), expected, atol=1e-4)


def test_prediction_runs_in_bounded_memory():
    net, many = MLP(500, seed=0).fit(X, LABELS, 0), np.zeros((100_000, 5), np.uint8)
    assert peak_allocation(lambda: net.predict_proba(many)) < 8_000_000
    assert net.predict(many[:0]).shape == (0,)


@pytest.mark.parametrize("container", [np.asfortranarray, sparse.csc_array])
@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_a_missing_value_names_its_row_and_column(bad, word, container):
    holed = np.ones((300_000, 5), np.float32)
    holed[299_000, 3] = bad
    net = small(standardize=False).fit(X, LABELS, 0)
    for call in (lambda X: net.fit(X, np.resize(LABELS, 300_000)), net.predict):
        with pytest.raises(ValueError, match=f"X holds {word} at row 299000, column 3"):
            call(container(holed))


@pytest.mark.parametrize("batchnorm", ["before", None])
def test_divergence_names_the_step_and_a_remedy(batchnorm):
    with pytest.raises(
        fastdl.DivergenceError, match=r"diverged at step \d+.*smaller learning rate"
    ):
        small(loss="mse", optimizer="sgd", lr=1e6, batchnorm=batchnorm).fit(X, X[:, 0])


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"y": LABELS[:99]}, "100 rows"),
        ({}, {"y": np.eye(100)}, "argmax"),
        ({}, {"y": np.ones(100)}, "classes="),
        ({}, {"y": [np.nan, *LABELS[1:].tolist()]}, "nan at row 0"),
        ({}, {"y": pd.array([None, *LABELS[1:]], "string")}, "<NA> at row 0"),
        ({}, {"validation_data": (X * np.nan, LABELS)}, "validation X holds NaN"),
        ({}, {"y": [None, *LABELS[1:]]}, "None at row 0"),
        ({}, {"X": np.tile(X, (2, 1)), "y": np.arange(200) + 0.5}, "squared_error"),
        ({}, {"X": X[:, 0]}, "one column per feature"),
        ({}, {"X": sparse.csr_array(X)}, "standardize=False"),
        ({}, {"sample_weight": -np.ones(100)}, "below zero"),
        ({}, {"early_stopping": 2}, "validation_data"),
        ({}, {"validation_data": (X[:, :2], LABELS)}, "2 columns"),
        ({}, {"validation_data": (X[:1], ["cow"])}, "'cow'"),
        ({"batch_size": 1}, {}, "batchnorm=None"),
        ({"loss": "poisson"}, {"y": X[:, 0]}, "0 or more"),
        ({"loss": "mse"}, {"y": np.full(100, np.nan)}, "y holds NaN at row 0"),
    ],
)
def test_bad_input_is_named_and_starts_nothing(settings, arguments, message):
    net = small(**settings)
    with pytest.raises(ValueError, match=message):
        net.fit(**{"X": X, "y": LABELS} | arguments)
    with pytest.raises(RuntimeError, match="call fit first"):
        net.predict(X)


@pytest.mark.parametrize("name", ["loss", "activation", "batchnorm", "init", "optimizer", "hidden"])
def test_bad_settings_are_named(name):
    with pytest.raises((TypeError, ValueError), match=name):
        MLP(**{name: "other"})


def test_rows_of_weight_zero_play_no_part():
    weights, spoiled = np.arange(100) >= 10, np.where(np.arange(100)[:, None] < 10, -9999, X)
    assert_same_run(*(small().fit(each, LABELS, 2, sample_weight=weights) for each in (X, spoiled)))


def test_a_callback_can_replace_an_array_and_return_anything():
    def replace(net):
        net.params["weights"][0] = net.params["weights"][0].copy()
        return "not True"

    assert_same_run(small().fit(X, LABELS, 3, callback=replace), small().fit(X, LABELS, 3))


def test_an_optimizer_of_other_containers_is_refused():
    with pytest.raises(TypeError, match="very params"):
        small(optimizer=lambda params, rate: fastdl.Adam(copy.copy(params), rate)).fit(X, LABELS)


def test_columns_in_another_order_are_refused(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    net = through_a_file(small().fit(frame, LABELS, 1), tmp_path / "net")
    assert_same_bits(net.predict(frame), net.predict(X))
    with pytest.raises(ValueError, match="'b' where the first fit had 'a'"):
        net.predict(frame[list("bacde")])


def test_the_best_weights_outlast_divergence_and_a_second_fit():
    data, net = (X, X[:, 0]), small(loss="mse", optimizer="sgd", lr=0.01)
    best = net.fit(*data, 3, validation_data=data, early_stopping=9).evaluate(*data)[0]
    net.lr = 1e6
    with pytest.raises(fastdl.DivergenceError):
        net.fit(*data, 9, validation_data=data, early_stopping=9)
    assert net.evaluate(*data)[0] == best


def test_a_copy_keeps_a_users_attributes():
    net = small()
    net.note = "mine"
    assert copy.deepcopy(net).note == "mine"
