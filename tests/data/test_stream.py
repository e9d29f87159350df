import collections
import hashlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastdl
from fastdl.data import _permute as permute
from fastdl.reference import shuffle as reference
from tests.checks import assert_same_bits


def order_of(n, seed, epoch):
    batches = fastdl.Batches(np.arange(n), batch_size=n, seed=seed)
    batches.epoch = epoch
    return next(iter(batches))


def test_the_stream_never_changes(isa, threads):
    """Stored runs resume into this stream. If this fails, mend the code and not the numbers."""
    assert fastdl.permutation(10, 0).tolist() == [1, 4, 7, 3, 0, 8, 6, 5, 2, 9]
    assert order_of(10, 2**70 + 1, 3).tolist() == [0, 6, 3, 5, 8, 4, 7, 2, 9, 1]
    digest = hashlib.sha256(order_of(1_000_003, 12345, 7).astype("<i8")).hexdigest()
    assert digest[:32] == "26efab19b37be5434a9ef0d421c1567c"


def test_the_generator_is_splitmix64():
    words = [reference.mix((1234567 + k * reference.GOLDEN) % 2**64) for k in (1, 2, 3)]
    assert words == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_every_short_length_equals_the_reference():
    for n in range(200):
        assert_same_bits(fastdl.permutation(n, n), reference.permutation(n, n))


@given(n=st.integers(1, 3000), seed=st.integers(0, 2**200), epoch=st.integers(0, 2**62))
def test_any_seed_and_epoch_equal_the_reference(n, seed, epoch):
    assert_same_bits(order_of(n, seed, epoch), reference.epoch_order(n, seed, epoch))


@pytest.mark.parametrize("position", [2**30 - 2, 2**30, 2**32, 2**62])
def test_draws_for_huge_orders_equal_the_reference(position):
    states = range(300)
    drawn = [permute.partners_at(state, position) for state in states]
    assert drawn == [reference.partners_at(state, position) for state in states]


def test_rejected_draws_equal_the_reference():
    position, states = 1_000_000_000, range(1000)
    drawn = [permute.partners_at(state, position) for state in states]
    assert drawn == [reference.partners_at(state, position) for state in states]
    assert any(after != state + reference.GOLDEN for state, (after, *_) in enumerate(drawn))


@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_all_120_orders_of_5_are_equally_likely(varied):
    keys = [(k, 0) if varied == "seed" else (0, k) for k in range(60_000)]
    counts = collections.Counter(permute.permutation(5, *key).tobytes() for key in keys)
    assert len(counts) == 120
    assert 0.001 < stats.chisquare(list(counts.values())).pvalue < 0.999


def test_position_says_nothing_of_value():
    n = 2_000_000
    order = fastdl.permutation(n, 1)
    assert (np.sort(order) == np.arange(n)).all()
    for bins in (lambda values: values * 40 // n, lambda values: values % 40):
        table = np.bincount(40 * bins(np.arange(n)) + bins(order)).reshape(40, 40)
        assert 0.001 < stats.chi2_contingency(table).pvalue < 0.999


def test_neighbouring_seeds_and_epochs_are_unrelated():
    n = 20_000
    orders = [order_of(n, seed, epoch) for seed in range(5) for epoch in range(5)]
    for first, second in itertools.combinations(orders, 2):
        assert abs(np.corrcoef(first, second)[0, 1]) < 4.5 / n**0.5
        assert (first == second).sum() < 10


def test_the_global_generator_plays_no_part():
    drawn = []
    for global_seed in (0, 0, 1):
        np.random.seed(global_seed)  # noqa: NPY002
        drawn.append([fastdl.permutation(50, seed).tolist() for seed in (3, None)])
    assert drawn[0][0] == drawn[2][0]
    assert drawn[0][1] != drawn[1][1]


def test_seeds_of_other_kinds():
    assert_same_bits(fastdl.permutation(9, np.uint8(4)), fastdl.permutation(9, 4))
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    assert_same_bits(fastdl.permutation(9, ours), reference.permutation(9, theirs))
    for seed, error in [(-1, ValueError), (1.0, TypeError), ("1", TypeError)]:
        with pytest.raises(error, match="seed"):
            fastdl.permutation(3, seed)


@pytest.mark.parametrize("n", [-1, 2.0, 2**62, 2**70])
def test_impossible_lengths_are_refused(n):
    with pytest.raises((TypeError, ValueError)):
        fastdl.permutation(n, 0)
