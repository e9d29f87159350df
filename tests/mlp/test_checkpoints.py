"""Files and copies of a network come back whole, and bad files are refused."""

import copy
import dataclasses
import datetime
import functools
import operator
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastdl
from fastdl import MLP, schedules
from tests.checks import assert_same_bits, peak_allocation
from tests.mlp.networks import CLONES, LABELS, X, assert_same_run, small, through_a_file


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


def test_a_copy_keeps_a_users_attributes():
    net = small()
    net.note = "mine"
    assert copy.deepcopy(net).note == "mine"


LABEL_KINDS = {
    "intervals": pd.cut(X[:, 0], 3),
    "quantiles": pd.Series(pd.qcut(X[:, 0], 4)),
    "periods": pd.period_range("2020-01", periods=3, freq="M").repeat(34)[:100],
    "zoned times": pd.date_range("2020", periods=2, tz="UTC").repeat(50),
    "time intervals": pd.cut(pd.date_range("2020", periods=100), 2),
    "durations": pd.to_timedelta([1, 2]).astype(object).repeat(50),
    "dates": [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)] * 50,
    "datetimes": [datetime.datetime(2020, 1, 1, 2, 3, 4, 5), datetime.datetime(2021, 1, 1)] * 50,
    "times": [datetime.time(1, 2), datetime.time(3, 4, 5, 6)] * 50,
    "timedeltas": [datetime.timedelta(1), datetime.timedelta(0, 1, 2)] * 50,
    "decimals": [Decimal("0.1"), Decimal("0.2")] * 50,
    "fractions": [Fraction(1, 3), Fraction(2, 3)] * 50,
    "uuids": [uuid.UUID(int=1), uuid.UUID(int=2)] * 50,
    "bytes": pd.Series([b"a\0", b"\xff"] * 50),
    "tuples": pd.Series([("a", 1), ("b", 2)] * 50),
    "huge integers": [2**70, 2**70 + 1] * 50,
}


@pytest.mark.parametrize("labels", LABEL_KINDS.values(), ids=LABEL_KINDS)
def test_labels_come_back_from_a_file(labels, tmp_path):
    net = small().fit(X, labels, 1)
    loaded = through_a_file(net, tmp_path / "net")
    assert_same_bits(loaded.predict(X).tolist(), net.predict(X).tolist())
    assert_same_run(loaded.fit(X, labels, 1), net.fit(X, labels, 1))


def test_labels_that_cannot_be_stored_are_refused_before_training():
    @dataclasses.dataclass(frozen=True, order=True)
    class Grade:
        value: int

    zoned = [datetime.datetime(2020, 1, day, tzinfo=datetime.timezone.utc) for day in (1, 2)]
    for labels in ([Grade(1), Grade(2)], zoned):
        with pytest.raises(TypeError, match="cannot store; use strings or integers"):
            small(lr=lambda step: pytest.fail("it trained")).fit(X, labels * 50)


def test_a_rate_that_was_once_a_function_does_not_block_loading(tmp_path):
    net = small(lr=lambda step: 0.01).fit(X, LABELS, 1)
    net.lr = 0.01
    resumed = through_a_file(net, tmp_path / "net").fit(X, LABELS, 1)
    assert_same_run(resumed, small(lr=0.01).fit(X, LABELS, 2))


def test_the_history_does_not_steer_training():
    def forget(net):
        net.history = fastdl.mlp.History()

    forgetful, expected = small().fit(X, LABELS, 3, callback=forget), small().fit(X, LABELS, 3)
    assert_same_bits(forgetful.params, expected.params)


EDITS = {
    "empty weights": (["arrays", "weights", 0], np.empty((0, 30_000), np.float32)),
    "empty wide weights": (["arrays", "weights"], [np.empty((0, 30_000), np.float32)] * 3),
    "weights that do not chain": (["arrays", "weights"], [np.ones((1, 9000), np.float32)] * 3),
    "weights of no size": (["arrays", "weights", 0], np.empty((10**8, 8), "V0")),
    "no weights": (["arrays", "weights"], []),
    "position past the end": (["progress", "position"], 101),
    "finished without weight": (["progress"], {"rows": 100, "position": 100}),
    "one row left": (["progress"], {"rows": 100, "position": 99, "weight": 99.0}),
    "negative weight": (["progress", "weight"], -16.0),
    "negative epoch": (["epoch"], -1),
    "no classes": (["classes"], None),
    "too few classes": (["classes"], np.array(["cat"])),
    "unknown label type": (["classes"], [{"type": "builtins:print", "arguments": ()}] * 3),
    "negative variance": (["input_moments", 1], -np.ones(5)),
    "too few columns": (["columns"], ["a"]),
}


@pytest.mark.parametrize(("keys", "value"), EDITS.values(), ids=EDITS)
def test_an_edited_file_is_refused_without_a_large_allocation(keys, value, tmp_path):
    path = tmp_path / "net"
    small().fit(X, LABELS, 1).save(path)
    state = fastdl.load(path)
    holder = functools.reduce(operator.getitem, keys[:-1], state["learned"])
    holder[keys[-1]] = holder[keys[-1]] | value if isinstance(value, dict) else value
    fastdl.save(path, state)

    def load():
        with pytest.raises(ValueError, match="holds no usable MLP"):
            MLP.load(path)

    assert peak_allocation(load) < 1_000_000


@pytest.mark.parametrize(("state", "message"), [([1], "no usable MLP"), ({"version": 3}, "newer")])
def test_another_kind_of_file_is_refused(state, message, tmp_path):
    fastdl.save(tmp_path / "other", state)
    with pytest.raises(ValueError, match=message):
        MLP.load(tmp_path / "other")


class Lookahead(fastdl.Adam):
    """It has data of its own, references to the parameters, and a function."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.fast = [W.T for W in params["weights"]]
        self.slow = [W.copy() for W in self.fast]
        self.count, self.blend = 0, lambda slow, fast: (slow + fast) / 2

    def step(self, grads):
        super().step(grads)
        self.count += 1
        if self.count % 3 == 0:
            for slow, fast in zip(self.slow, self.fast, strict=True):
                slow[...] = fast[...] = self.blend(slow, fast)


@pytest.mark.parametrize("clone", ["joblib", "pickle", "deepcopy"])
def test_a_copy_keeps_the_data_of_an_optimizer_subclass(clone, tmp_path):
    net = CLONES[clone](small(optimizer=Lookahead).fit(X, LABELS, 1), tmp_path / "net")
    assert_same_run(net.fit(X, LABELS, 1), small(optimizer=Lookahead).fit(X, LABELS, 2))
