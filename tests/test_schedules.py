import itertools
import math
import pickle

import numpy as np
import pytest

import fastdl
from fastdl import schedules as s

VALUES = [
    (s.inverse_time(1, 0.5, 10), {0: 1, 5: 0.8, 20: 0.5}),
    (s.inverse_time(1, 0.5, 10, staircase=True), {9: 1, 10: 2 / 3}),
    (s.exponential(2, 0.25, 10), {0: 2, 5: 1, 10: 0.5, 10**9: 0}),
    (s.exponential(2, 0.25, 10, staircase=True), {19: 0.5}),
    (s.natural_exp(2, 3, 10), {0: 2, 5: 2 * math.exp(-1.5)}),
    (s.polynomial(1, 10, end_lr=0.2, power=2), {0: 1, 5: 0.4, 10: 0.2, 99: 0.2}),
    (s.polynomial(1, 10, end_lr=0, cycle=True), {0: 1, 10: 0, 11: 0.45, 20: 0, 21: 0.3}),
    (s.piecewise([2, 5], [3, 2, 1]), {0: 3, 1: 3, 2: 2, 4: 2, 5: 1, 99: 1}),
    (s.cosine(3, 6, end_lr=1), {0: 3, 2: 2.5, 3: 2, 6: 1, 7: 1}),
    (s.warmup(2, 4), {0: 0.5, 2: 1.5, 3: 2, 99: 2}),
    (s.warmup(s.cosine(1, 10), 0), {0: 1, 5: 0.5, 99: 0}),
    (s.warmup(s.cosine(1, 10), 10), {0: 0.1, 9: 1, 10: 1, 15: 0.5, 20: 0, 99: 0}),
]
GROWN = s.grow_batch(s.exponential(1, 0.5, 4), batch_size=3, max_batch_size=8, num_samples=10)


@pytest.mark.parametrize(("schedule", "values"), VALUES, ids=repr)
def test_values_in_any_order(schedule, values):
    for step in [*values, *reversed(values)]:
        assert schedule(step) == pytest.approx(values[step])


@pytest.mark.parametrize("schedule", [*(pair[0] for pair in VALUES), *GROWN], ids=repr)
def test_copies_are_equal(schedule):
    for clone in (pickle.loads(pickle.dumps(schedule)), s.from_state(s.to_state(schedule))):
        assert clone == schedule
        assert [clone(k) for k in range(30)] == [schedule(k) for k in range(30)]


@pytest.mark.parametrize("schedule", [pair[0] for pair in VALUES], ids=repr)
def test_repr_is_the_call(schedule):
    assert eval(repr(schedule), vars(s)) == schedule


@pytest.mark.parametrize("ending", [{}, {"drop_last": True}, {"merge_last": True}])
def test_a_growing_batch_keeps_in_step_with_its_rate(ending):
    base_length = len(fastdl.Batches(np.arange(100), batch_size=6, **ending))
    decaying = s.exponential(0.4, 0.5, base_length, staircase=True)
    lr, size = s.grow_batch(decaying, batch_size=6, max_batch_size=30, num_samples=100, **ending)
    batches, steps = fastdl.Batches(np.arange(100), batch_size=size, **ending), itertools.count()
    for expected_size, rate in [(6, 0.4), (12, 0.4), (24, 0.4), (30, 0.25), (30, 0.125)]:
        epoch = [(len(batch), lr(next(steps))) for batch in batches]
        assert epoch[0][0] == expected_size
        assert [used for _, used in epoch] == pytest.approx([rate] * len(epoch))
    assert lr(0) == 0.4


def test_a_rate_that_reaches_zero_gives_the_largest_batch():
    lr, size = s.grow_batch(s.cosine(1, 5), batch_size=2, max_batch_size=4, num_samples=10)
    assert (size(7), lr(100)) == (4, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: s.cosine(1, 0),
        lambda: s.exponential(-1, 0.5, 1),
        lambda: s.piecewise([3, 3], [1, 2, 3]),
        lambda: s.piecewise([3], [1]),
        lambda: s.warmup(1, -1),
        lambda: s.cosine(1, 1)(-1),
        lambda: s.grow_batch(s.warmup(GROWN[0], 1), batch_size=1, max_batch_size=4, num_samples=9),
        lambda: s.grow_batch(1, batch_size=8, max_batch_size=4, num_samples=100),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(ValueError, match=r"must|need"):
        call()


def test_a_batch_grows_only_after_the_warm_up():
    schedule = s.warmup(s.exponential(0.1, 0.5, 100), 100)
    lr, size = s.grow_batch(schedule, batch_size=10, max_batch_size=1000, num_samples=1000)
    assert [size(epoch) for epoch in range(5)] == [10, 10, 20, 40, 80]
    assert [lr(k) for k in (0, 49, 99, 100, 200)] == pytest.approx([0.001, 0.05, 0.1, 0.1, 0.1])


def test_a_long_warm_up_is_walked_through_once():
    calls = []

    def rising(step):
        calls.append(step)
        return step

    lr, _ = s.grow_batch(rising, batch_size=1, max_batch_size=1, num_samples=1)
    assert lr(1000) == 1000
    assert len(calls) < 10_000


def test_a_stored_schedule_cannot_hold_itself():
    state = s.to_state(s.warmup(1, 1))
    state["arguments"]["schedule"] = state
    with pytest.raises(ValueError, match="nests over"):
        s.from_state(state)
