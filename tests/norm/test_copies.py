"""A copy of a layer goes on training, linked to the optimizer that was copied with it."""

import copy
import pickle

import joblib
import numpy as np
import pytest

import fastdl
from fastdl import caffe
from tests.checks import assert_same_bits

X, DY = np.random.default_rng(0).standard_normal((2, 8, 3), np.float32)


@pytest.fixture(params=["deepcopy", "pickle", "joblib", "read-only memory map"])
def duplicate(request, tmp_path):
    def through_joblib(value, mmap_mode=None):
        joblib.dump(value, tmp_path / "copy")
        return joblib.load(tmp_path / "copy", mmap_mode=mmap_mode)

    return {
        "deepcopy": copy.deepcopy,
        "pickle": lambda value: pickle.loads(pickle.dumps(value)),
        "joblib": through_joblib,
        "read-only memory map": lambda value: through_joblib(value, mmap_mode="r"),
    }[request.param]


def state_after_step(layer, optimizer):
    layer.forward(X, training=True)
    layer.backward(DY)
    optimizer.step(layer.grads if isinstance(optimizer.params, dict) else layer.diffs)
    return layer.state_dict()


@pytest.mark.parametrize(
    ("make", "held"),
    [(fastdl.BatchNorm, "params"), (caffe.Scale, "params"), (caffe.Scale, "blobs")],
)
def test_a_layer_stays_linked_to_its_optimizer(make, held, duplicate):
    layer = make(3)
    pair = layer, fastdl.Adam(getattr(layer, held), 0.1)
    state_after_step(*pair)
    copied_pair = duplicate(pair)
    assert_same_bits(state_after_step(*copied_pair), state_after_step(*pair))


def test_blobs_stay_linked_when_the_optimizer_is_loaded_first(duplicate):
    layer = caffe.Scale(3)
    optimizer = fastdl.Adam(layer.blobs, 0.1)
    copied_optimizer, copied_layer = duplicate((optimizer, layer))
    expected = state_after_step(layer, optimizer)
    assert_same_bits(state_after_step(copied_layer, copied_optimizer), expected)


def test_statistics_go_on_in_a_copy(duplicate):
    layer, scaler = caffe.BatchNorm(3), fastdl.Standardizer().fit(DY)
    layer.forward(DY, training=True)
    copied_layer, copied_scaler = duplicate((layer, scaler))
    for each in (layer, copied_layer):
        each.forward(X, training=True)
    copied_scaler.load_state_dict(scaler.fit(X).state_dict())
    assert_same_bits(copied_layer.state_dict(), layer.state_dict())
    assert_same_bits(copied_scaler.transform(X), scaler.transform(X))


def test_joined_blobs_are_copied_whole(duplicate):
    blobs = caffe.Scale(1).blobs
    blobs += caffe.Scale(1, bias_term=True).blobs
    assert np.ravel(duplicate(blobs)).tolist() == [1, 1, 0]


@pytest.mark.parametrize("make", [fastdl.BatchNorm, caffe.Scale])
def test_replaced_parameters_are_the_ones_that_train(make):
    assigned, replaced = make(3), make(3)
    optimizers = [fastdl.SGD(layer.params, 0.1) for layer in (assigned, replaced)]
    assigned.gamma = [1, 2, 3]
    replaced.params.update(gamma=np.float32([1, 2, 3]))
    expected, actual = map(state_after_step, (assigned, replaced), optimizers)
    assert_same_bits(actual, expected)


def test_parameters_can_be_replaced_by_another_dtype():
    layer = fastdl.BatchNorm(3)
    layer.params.update(gamma=np.ones(3), beta=np.zeros(3))
    layer.forward(X, training=True)
    layer.backward(np.ones_like(X))
    assert layer.dbeta.tolist() == [8, 8, 8]
