"""The rules for arrays that are read and written, as optimizers apply them."""

import numpy as np
import pandas as pd
import pytest

import fastdl
from tests.awkward import READABLE


def test_a_view_updates_its_base():
    base = np.zeros((2, 4))
    fastdl.SGD(base[:, ::2], 1).step(np.broadcast_to([1.0, 2.0], (2, 2)))
    assert base.tolist() == [[-1, 0, -2, 0]] * 2


@pytest.mark.parametrize(
    "grad", [[[1, 0]], np.array([[True, False]]), pd.DataFrame({"a": [1.0], "b": [False]})]
)
def test_a_gradient_is_anything_that_forms_an_array(grad):
    param = np.zeros((1, 2))
    fastdl.SGD(param, 1).step(grad)
    assert param.tolist() == [[-1, 0]]


def test_memory_maps_are_updated(tmp_path):
    fastdl.SGD(np.memmap(tmp_path / "w", np.float32, "w+", shape=2), 1).step([1, 2])
    assert np.fromfile(tmp_path / "w", np.float32).tolist() == [-1, -2]


def test_a_read_only_gradient_is_left_alone():
    param, grad = np.ones(3), READABLE["read_only"](np.ones(3))
    fastdl.SGD(param, 1, momentum=0.5, nesterov=True, weight_decay=1).step(grad)
    assert (param.tolist(), grad.tolist()) == ([-2] * 3, [1] * 3)


@pytest.mark.parametrize(
    ("param", "error", "message"),
    [
        (1.0, TypeError, "must be a NumPy array"),
        (np.ones(2, int), TypeError, "float32 or float64"),
        (np.ones(2, np.float16), TypeError, "float32 or float64"),
        (np.ones(2, complex), TypeError, "float32 or float64"),
        (np.ma.ones(2), TypeError, "masked"),
        (READABLE["read_only"](np.ones(2)), ValueError, "read-only"),
        (READABLE["byte_swapped"](np.ones(2)), ValueError, "byte order"),
        (np.lib.stride_tricks.as_strided(np.ones(1), (2,), (0,)), ValueError, "overlap"),
        (np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8)), ValueError, "overlap"),
    ],
)
def test_what_cannot_be_written_in_place_is_refused(param, error, message):
    with pytest.raises(error, match=rf"params\['W'\].*{message}"):
        fastdl.Adam({"W": param})
    with pytest.raises(error, match=f"velocity.*{message}"):
        fastdl.momentum_update(np.ones(2), [1, 1], param, lr=1)


@pytest.mark.parametrize(
    ("grad", "error"),
    [
        ([1.0], ValueError),
        (np.ones((2, 1)), ValueError),
        ([1, [2, 3]], ValueError),
        ([1j, 1], TypeError),
        (["1", "2"], TypeError),
        (np.array(["1", 2], object), TypeError),
        ([None, 1], TypeError),
        (np.ma.ones(2), TypeError),
        ([np.ma.ones(1)] * 2, TypeError),
    ],
)
def test_everything_is_checked_before_anything_is_written(grad, error):
    params = [np.ones(2), np.ones(2)]
    with pytest.raises(error, match=r"grads\[1\]"):
        fastdl.SGD(params, 1).step([np.ones(2), grad])
    assert (params[0] == 1).all()


def test_parameters_are_checked_at_every_step():
    params = [np.ones(4), np.ones(4)]
    optimizer = fastdl.Adam(params)
    params[1].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step(list(np.ones((2, 4))))
    params[1] = params[0][::-1]
    with pytest.raises(ValueError, match="shares memory"):
        optimizer.step(list(np.ones((2, 4))))
    assert (params[0] == 1).all()


def test_overlapping_parameters_are_refused_by_name():
    W, b = np.ones((3, 3)), np.ones(10)
    for first, second in [(W, W), (W, W.T), (b[:6], b[4:]), (b[::3], b[9:])]:
        with pytest.raises(ValueError, match="shares memory") as refusal:
            fastdl.Adam([first, b[1:2].copy(), second])
        assert "params[0]" in str(refusal.value)
        assert "params[2]" in str(refusal.value)


def test_an_overlap_is_found_between_arrays_that_are_not_neighbours():
    b = np.ones(20)
    with pytest.raises(ValueError, match="shares memory"):
        fastdl.Adam([b[::19], b[3:5], b[7:9], b[18:]])


@pytest.mark.parametrize("halves", [np.s_[:5, 5:], np.s_[::2, 1::2]])
def test_disjoint_views_are_fine(halves):
    b = np.zeros(10)
    fastdl.SGD([b[half] for half in halves], 1).step([np.ones(5)] * 2)
    assert (b == -1).all()


def test_a_gradient_may_be_its_own_parameter_but_no_other():
    a, b = np.ones((2, 3, 3))
    optimizer = fastdl.SGD([a, b], 0.5)
    optimizer.step([a, b[:]])
    for grads in ([b, a], [a.T, None], [None, a]):
        with pytest.raises(ValueError, match="shares memory"):
            optimizer.step(grads)
    assert (a == 0.5).all()


def test_state_must_have_its_own_memory_and_match_the_parameter():
    param, m, v = np.ones((3, 4))
    for grad, first, second in [(v[::-1], m, v), (param[::-1], m, v), (v, m, m), (v, param, m)]:
        with pytest.raises(ValueError, match="shares memory"):
            fastdl.adam_update(param, grad, first, second, 1, lr=1)
    with pytest.raises(TypeError, match="v is float32"):
        fastdl.adam_update(param, np.ones(4), m, v.astype(np.float32), 1, lr=1)
    with pytest.raises(ValueError, match="m has shape"):
        fastdl.adam_update(param, np.ones(4), m[:3], v, 1, lr=1)


def test_containers_must_hold_arrays():
    endless = []
    endless.append(endless)
    for params, message in [({}, "no arrays"), (endless, "hold itself")]:
        with pytest.raises(ValueError, match=message):
            fastdl.Adam(params)
