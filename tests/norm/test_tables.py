"""What is fitted on a table refuses a table with other features."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastdl
from fastdl import caffe
from tests.checks import assert_same_bits

VALUES = np.array([[0.0, 100], [2, 300]])
FRAME = pd.DataFrame(VALUES, columns=["a", "b"])
SWAPPED = FRAME[["b", "a"]]
LABELS = {
    "text": ["a", "b"],
    "default": [0, 1],
    "years": [2020, 2021],
    "floats": [0.5, np.nan],
    "mixed": ["1", 1],
    "dates": pd.date_range("2020-01-01", periods=2),
    "levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
}


def copies_of(original, blank, folder):
    fastdl.save(folder / "state.npz", original.state_dict())
    blank.load_state_dict(fastdl.load(folder / "state.npz"))
    return [original, blank, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_a_standardizer_and_its_copies_refuse_reordered_columns(labels, tmp_path):
    frame = pd.DataFrame(VALUES, columns=labels)
    for scaler in copies_of(fastdl.Standardizer().fit(frame), fastdl.Standardizer(), tmp_path):
        for method in (scaler.partial_fit, scaler.transform, scaler.inverse_transform):
            with pytest.raises(ValueError, match="same order"):
                method(frame.iloc[:, ::-1])
        assert scaler.count == 2
        assert_allclose(
            [scaler.transform(frame), scaler.transform(VALUES)], [[[-1, -1], [1, 1]]] * 2
        )


def test_with_axis_0_the_features_are_the_index():
    scaler = fastdl.Standardizer(axis=0).fit(FRAME.T)
    assert_allclose(scaler.transform(FRAME.T.iloc[:, ::-1]), [[1, -1], [1, -1]])
    with pytest.raises(ValueError, match="'b'"):
        scaler.transform(SWAPPED.T)


def test_fitting_again_or_loading_replaces_the_labels():
    unlabelled = fastdl.Standardizer().fit(VALUES).state_dict()
    assert list(unlabelled) == ["axis", "count", "mean", "var", "residual"]
    scaler = fastdl.Standardizer().fit(FRAME).fit(SWAPPED)
    assert scaler.state_dict()["feature_labels"] == ["b", "a"]
    scaler.load_state_dict(unlabelled)
    assert_same_bits(scaler.state_dict(), unlabelled)
    assert scaler.partial_fit(FRAME).state_dict()["feature_labels"] == ["a", "b"]
    with pytest.raises(ValueError, match="2 labels"):
        scaler.load_state_dict(unlabelled | {"feature_labels": ["a"]})


@pytest.mark.parametrize("bad", [np.nan, np.inf, "text"])
def test_a_bad_value_names_its_column(bad):
    scaler = fastdl.Standardizer()
    with pytest.raises((FloatingPointError, TypeError), match="column 'b'"):
        scaler.partial_fit(pd.DataFrame({"a": [1, 2], "b": [1, bad]}))
    assert_same_bits(scaler.state_dict(), fastdl.Standardizer().state_dict())


@pytest.mark.parametrize("make", [fastdl.BatchNorm, caffe.BatchNorm, caffe.Scale])
def test_a_layer_and_its_copies_refuse_reordered_columns(make, tmp_path):
    original = make(2)
    original.forward(FRAME, training=True)
    for layer in copies_of(original, make(2), tmp_path):
        for training in (False, True):
            with pytest.raises(ValueError, match="same order"):
                layer.forward(SWAPPED, training=training)
        assert_same_bits(
            layer.forward(FRAME, training=False), layer.forward(VALUES, training=False)
        )


def test_recomputing_statistics_checks_and_keeps_the_labels():
    layer = fastdl.BatchNorm(2)
    with pytest.raises(ValueError, match="same order"):
        layer.recompute_statistics([FRAME, SWAPPED])
    layer.recompute_statistics([FRAME])
    with pytest.raises(ValueError, match="same order"):
        layer.recompute_statistics([SWAPPED])
