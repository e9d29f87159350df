import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastdl
from tests.checks import assert_same_bits, peak_allocation


def test_uses_the_training_sets_statistics(dtype, rng):
    train, test = rng.normal(5, 1e-3, (2, 3, 50)).astype(dtype)
    train[1] = 0.1
    scaler = fastdl.Standardizer(axis=0).fit(test).fit(train)
    mean, deviation = train.mean(1, float, keepdims=True), train.std(1, float, keepdims=True)
    deviation[1] = 1
    result = scaler.transform(test)
    assert result.dtype == dtype
    assert_allclose(result, (test - mean) / deviation, atol=1e-6)
    assert_allclose(scaler.inverse_transform(result), test, rtol=4 * np.finfo(dtype).eps)


def test_chunks_give_the_statistics_of_the_whole(rng):
    noise = np.sort(rng.integers(-1000, 1000, (3000, 2)), axis=0) / 1024
    scaler = fastdl.Standardizer()
    for chunk in np.array_split(1e9 + noise, 1700):
        scaler.partial_fit(chunk)
    assert scaler.count == 3000
    assert_allclose(scaler.mean, 1e9 + noise.mean(0), rtol=2e-16)
    assert_allclose(scaler.var, noise.var(0), rtol=1e-13)


def test_integers_are_fitted_a_piece_at_a_time(rng):
    images, scaler = rng.integers(0, 256, (20_000, 500), np.uint8), fastdl.Standardizer()
    assert peak_allocation(lambda: scaler.fit(images)) < images.nbytes
    assert_allclose([scaler.mean, scaler.var], [images.mean(0), images.var(0)], rtol=1e-6)


def test_bad_data_changes_nothing():
    scaler = fastdl.Standardizer()
    with pytest.raises(RuntimeError, match="fit"):
        scaler.transform(np.eye(2))
    before = scaler.fit(np.eye(2)).state_dict()
    with pytest.raises(FloatingPointError, match="feature 1"):
        scaler.fit([[1, np.nan]])
    with pytest.raises(ValueError, match="3 features"):
        scaler.partial_fit(np.eye(3))
    with pytest.raises(ValueError, match="shape"):
        scaler.load_state_dict(before | {"var": np.ones(3)})
    assert_same_bits(scaler.state_dict(), before)


def test_resumes(rng):
    first, second = rng.normal(size=(2, 5, 3))
    original, loaded = fastdl.Standardizer(axis=0).fit(first), fastdl.Standardizer()
    loaded.load_state_dict(original.state_dict())
    assert_same_bits(*(scaler.partial_fit(second).state_dict() for scaler in (loaded, original)))


def test_fitting_again_does_not_change_a_mean_that_was_read_before():
    scaler = fastdl.Standardizer()
    mean = scaler.fit([[0], [2]]).mean
    scaler.partial_fit([[9]]).fit([[5], [7]])
    assert mean == 1


def test_a_frame_with_boolean_and_nullable_columns():
    frame = pd.DataFrame({"a": np.float32([1e-39, 3e-39]), "b": [False, True]})
    for X in (frame, frame.astype({"b": "Int64"})):
        scaler = fastdl.Standardizer().partial_fit(X[:0]).partial_fit(X)
        assert_allclose(scaler.transform(X), [[-1, -1], [1, 1]], rtol=1e-6)
    assert scaler.transform(frame).dtype == np.float32


def test_a_feature_that_differs_only_by_rounding_is_constant():
    scaler = fastdl.Standardizer().fit([[0.1], [0.3 - 0.2]])
    assert_allclose(scaler.transform([[1.1]]), 1)
