"""`load(path, into=...)` restores everything in place, or nothing."""

import copy

import numpy as np
import pytest

import fastdl
from fastdl.storage.restore import restore_into
from tests.checks import assert_same_bits
from tests.storage.interrupting import at_every_bytecode

X = np.sin(np.arange(24.0) ** 2).reshape(8, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def new_run(lr=0.1):
    layer = fastdl.BatchNorm(3, dtype=float)
    params = {"bn": layer.params, "W": np.ones((3, 2)).T}
    return {
        "params": params,
        "layer": layer,
        "optimizer": fastdl.Adam(params, lr),
        "batches": fastdl.Batches(X, batch_size=2, seed=0),
        "average": fastdl.EMA(),
        "losses": [],
        "epoch": 0,
    }


def train(run):
    layer = run["layer"]
    x = next(iter(run["batches"]))
    run["losses"].append(float(layer.forward(x, training=True)[0, 0]))
    layer.backward(x)
    run["optimizer"].step({"bn": layer.grads, "W": x})
    run["average"].update(run["params"])
    run["epoch"] += 1
    return run


def state_of(run):
    return {
        name: part.state_dict() if hasattr(part, "state_dict") else copy.deepcopy(part)
        for name, part in run.items()
    }


def test_a_whole_run_is_restored_in_place(path):
    state, run = state_of(train(new_run())), new_run()
    gamma, losses = run["layer"].gamma, run["losses"]
    fastdl.save(path, state)
    assert_same_bits(fastdl.load(path, into=run), state)
    assert_same_bits(state_of(run), state)
    assert run["params"]["bn"]["gamma"] is gamma
    assert run["losses"] is losses


def test_states_can_be_left_out_but_weights_cannot(path):
    fastdl.save(path, {"W": np.ones(2), "more": [np.ones(1)], "state": {"steps": 3}})
    into = {"W": np.zeros(2)}
    with pytest.raises(ValueError, match=r"lacks the keys \['more'\]"):
        fastdl.load(path, into=into)
    into["more"] = None
    assert fastdl.load(path, into=into)["state"] == {"steps": 3}
    assert_same_bits(into, {"W": np.ones(2), "more": [np.ones(1)]})


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["params"].update(W=np.ones((3, 2))),
        lambda state: state["params"].update(W=np.full((2, 3), "1")),
        lambda state: state["params"].update(W=None),
        lambda state: state["params"].pop("W"),
        lambda state: state["optimizer"].update(steps=-1),
        lambda state: state["batches"].update(rows=1),
        lambda state: state["other layer"].update(gamma=np.ones(1)),
        lambda state: state.update(epoch=np.ones(1)),
    ],
)
def test_any_mismatch_changes_nothing(damage, path):
    extra = {"other layer": fastdl.BatchNorm(2)}
    state, run = state_of(train(new_run()) | extra), new_run(lr=lambda step: 0.5) | extra
    before = state_of(run)
    damage(state)
    fastdl.save(path, state)
    with pytest.raises((TypeError, ValueError)):
        fastdl.load(path, into=run)
    assert_same_bits(state_of(run), before)


def test_an_interruption_changes_everything_or_nothing():
    def make():
        W = np.zeros(2)
        return {"W": W, "optimizer": fastdl.SGD(W, 1.0), "epoch": 0}

    state = {"W": np.ones(2), "optimizer": fastdl.SGD(np.ones(2), 2.0).state_dict(), "epoch": 1}
    at_every_bytecode(make, lambda run: restore_into(run, state), state_of)


@pytest.mark.parametrize(
    ("saved", "target", "expected"),
    [
        (np.float64([0.1]), np.float32([0]), np.float32([0.1])),
        (np.int8([3]), np.int64([0]), np.int64([3])),
        (np.array(["a"]), np.array(["bcd"]), np.array(["a"], "U3")),
        (np.float32(2), np.zeros(()), np.array(2.0)),
    ],
)
def test_dtypes_that_convert(saved, target, expected, path):
    fastdl.save(path, saved)
    fastdl.load(path, into=target)
    assert_same_bits(target, expected)


@pytest.mark.parametrize(
    ("saved", "into", "message"),
    [
        (np.float64([1e300]), np.float32([0]), "too large"),
        (np.float64([0.5]), np.int64([0]), "cannot hold"),
        (np.int64([2**53 + 1]), np.float64([0]), "cannot hold"),
        (np.array(["long"]), np.array(["s"]), "cannot hold"),
        (np.ones(2), np.broadcast_to(0.0, 2), "read-only"),
        (np.ones(2), [0.0, 0.0], "holds no array"),
        ([np.ones(2)], [{1, 2}], "must be a NumPy array"),
        ([np.ones(1), np.zeros(1)], [np.ones(1)] * 2, "twice"),
    ],
)
def test_what_cannot_take_the_saved_values(saved, into, message, path):
    fastdl.save(path, saved)
    with pytest.raises((TypeError, ValueError), match=message):
        fastdl.load(path, into=into)
