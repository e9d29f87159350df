"""Data as users bring it gives the same result as clean data, or an error that names the cause."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import load_diabetes

from tests import awkward
from tests.checks import assert_same_bits, peak_allocation
from tests.mlp.networks import LABELS, RNG, X, assert_same_run, small, through_a_file


def test_a_row_of_weight_0_does_not_make_a_copy_of_the_data():
    data, weights = RNG.random((40_000, 200), np.float32), np.ones(40_000)
    weights[7], net = 0, small()
    fit = functools.partial(net.fit, data, data[:, 0] > 0.5, 0, sample_weight=weights)
    assert peak_allocation(fit) < data.nbytes / 3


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


@pytest.mark.parametrize("container", [np.asfortranarray, sparse.csc_array])
@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_a_missing_value_names_its_row_and_column(bad, word, container):
    holed = np.ones((300_000, 5), np.float32)
    holed[299_000, 3] = bad
    net = small(standardize=False).fit(X, LABELS, 0)
    for call in (lambda X: net.fit(X, np.resize(LABELS, 300_000)), net.predict):
        with pytest.raises(ValueError, match=f"X holds {word} at row 299000, column 3"):
            call(container(holed))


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


def test_rows_of_weight_zero_play_no_part():
    weights, spoiled = np.arange(100) >= 10, np.where(np.arange(100)[:, None] < 10, -9999, X)
    assert_same_run(*(small().fit(each, LABELS, 2, sample_weight=weights) for each in (X, spoiled)))


def test_columns_in_another_order_are_refused(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde"))
    net = through_a_file(small().fit(frame, LABELS, 1), tmp_path / "net")
    assert_same_bits(net.predict(frame), net.predict(X))
    with pytest.raises(ValueError, match="'b' where the first fit had 'a'"):
        net.predict(frame[list("bacde")])


COLUMN_LABELS = {
    "integers": [10, 20, 30, 40, 50],
    "the default": range(5),
    "floats and NaN": [0.5, 1.5, np.nan, 2.5, 3.5],
    "mixed": ["a", 1, ("b", 2), 2.5, None],
    "two levels": pd.MultiIndex.from_product([["a"], range(5)]),
    "dates": pd.date_range("2020", periods=5),
}


@pytest.mark.parametrize("labels", COLUMN_LABELS.values(), ids=COLUMN_LABELS)
def test_columns_are_told_apart_by_labels_of_any_type(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    net = through_a_file(small().fit(frame, LABELS, 1), tmp_path / "net")
    assert_same_bits(net.predict(frame), net.predict(X))
    swapped = frame.iloc[:, [1, 0, 2, 3, 4]]
    for call in (
        lambda: net.predict_proba(swapped),
        lambda: net.evaluate(swapped, LABELS),
        lambda: net.fit(swapped, LABELS),
        lambda: net.fit(frame, LABELS, validation_data=(swapped, LABELS)),
    ):
        with pytest.raises(ValueError, match="where the first fit had"):
            call()


def test_a_frame_without_names_is_like_an_array():
    net = small().fit(pd.DataFrame(X, columns=list("abcde")), LABELS, 1)
    assert_same_bits(net.predict(pd.DataFrame(X)), net.predict(X))


def test_target_columns_in_another_order_are_refused(tmp_path):
    y = pd.DataFrame(X[:, :2], columns=["price", "area"])
    net = through_a_file(small(loss="mse").fit(X, y, 1), tmp_path / "net")
    with pytest.raises(ValueError, match="y has the column 'area' where the first fit had 'price'"):
        net.fit(X, y[["area", "price"]])


@pytest.mark.parametrize("role", ["X", "y"])
@pytest.mark.parametrize(
    "column",
    [
        ["text"] * 100,
        ["1.5"] * 100,
        pd.Categorical(["a", "b"] * 50),
        pd.date_range("2020", periods=100),
        [1.0] * 99 + [np.nan],
        pd.array([1] * 99 + [None], "Int64"),
        [True] * 99 + [None],
    ],
    ids=["text", "digits", "categories", "dates", "NaN", "NA", "None"],
)
def test_a_bad_column_is_named(column, role):
    frame = pd.DataFrame({"area": X[:, 0], "city": column})
    with pytest.raises((TypeError, ValueError), match=f"^{role} .*column 'city'"):
        small(loss="mse").fit(**{"X": X, "y": X[:, 0], role: frame})


PRICES = np.random.default_rng(0).normal(200_000, 50_000, 3000)
MEASUREMENTS = {
    "whole prices": PRICES.astype(int),
    "whole prices as floats": PRICES.round(),
    "prices in thousands": PRICES.round(-3),
    "Python numbers": PRICES.astype(int).astype(object),
    "a few fractions": PRICES[:30],
    "ratings": (PRICES / 50_000).round(1),
    "disease progression": load_diabetes().target,
}


@pytest.mark.parametrize("y", MEASUREMENTS.values(), ids=MEASUREMENTS)
def test_measurements_are_not_taken_for_classes_unless_declared(y):
    rows = np.zeros((len(y), 1))
    with pytest.raises(ValueError, match=r'loss="mse".*classes='):
        small().fit(rows, y)
    assert len(small().fit(rows, y, 0, classes=np.unique(y)).classes) == len(np.unique(y))


@pytest.mark.parametrize(
    "y",
    [
        np.arange(3),
        np.array([0.5, 1.5] * 5),
        np.random.default_rng(0).integers(0, 1000, 3000),
        np.repeat(np.arange(10_000, 99_000, 400), 10),
        PRICES.astype(str),
    ],
    ids=["one row each", "half stars", "class numbers", "postal codes", "text"],
)
def test_many_real_classes_are_accepted(y):
    assert len(small().fit(np.zeros((len(y), 1)), y, 0).classes) == len(np.unique(y))
