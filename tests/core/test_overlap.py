"""The overlap check: exact for any views of one buffer, and never quadratic."""

import itertools

import numpy as np
import pytest

import fastdl


def random_views(rng, base, count):
    """Slices of `base` with any steps and directions, and some with a transposed or lost axis."""
    views = []
    for _ in range(count):
        index = []
        for length in base.shape:
            start = int(rng.integers(length))
            stop = start + 1 + int(rng.integers(length) * rng.random() ** 3)
            index.append(slice(start, stop, int(rng.choice([1, 1, 2, 3]))))
        view = np.flip(base[tuple(index)], tuple(np.flatnonzero(rng.random(base.ndim) < 0.3)))
        views.append(view.T if rng.random() < 0.3 else view)
    return views


def random_runs(rng, base, count):
    """Slices of the flat buffer, whose strides have nothing to do with each other."""
    starts = rng.integers(base.size, size=count)
    return [base.ravel()[start :: rng.integers(1, 40)][: rng.integers(1, 6)] for start in starts]


def any_shared(written, read=()):
    pairs = [*itertools.combinations(written, 2), *itertools.product(written, read)]
    return any(np.shares_memory(a, b) for a, b in pairs)


def disjoint_subset(views):
    kept = []
    for view in views:
        if not any(np.shares_memory(view, other) for other in kept):
            kept.append(view)
    return kept


@pytest.mark.parametrize("make_views", [random_views, random_runs])
@pytest.mark.parametrize("shape", [(300,), (17, 19), (6, 7, 8)])
def test_the_check_agrees_with_numpy(make_views, shape, rng):
    outcomes = set()
    for _ in range(60):
        base = np.zeros(shape, np.float32)
        params = disjoint_subset(make_views(rng, base, int(rng.integers(2, 60))))
        optimizer = fastdl.SGD(params, 1)
        for extra in make_views(rng, base, 6):
            shared = any(np.shares_memory(extra, param) for param in params)
            outcomes.add(shared)
            if shared:
                with pytest.raises(ValueError, match=rf"shares memory with params\[{len(params)}"):
                    fastdl.SGD([*params, extra], 1)
                continue
            fastdl.SGD([*params, extra], 1)
        optimizer.step([np.ones(param.shape) for param in params])
        assert -base.sum() == sum(param.size for param in params)
    assert outcomes == {True, False}


@pytest.mark.parametrize("make_views", [random_views, random_runs])
def test_gradients_may_overlap_each_other_but_no_parameter(make_views, rng):
    outcomes = set()
    for _ in range(200):
        base = np.zeros((17, 19))
        params = disjoint_subset(make_views(rng, base, 25))
        grads = make_views(rng, base, 2) * 2
        optimizer = fastdl.SGD(params + [np.zeros(grad.shape) for grad in grads], 1)
        shared = any_shared(params, grads)
        outcomes.add(shared)
        if shared:
            with pytest.raises(ValueError, match="shares memory with grads"):
                optimizer.step([None] * len(params) + grads)
        else:
            optimizer.step([None] * len(params) + grads)
    assert outcomes == {True, False}


def test_views_that_share_only_part_of_a_value_overlap():
    memory = bytearray(1000)
    columns = [np.ndarray(5, np.float32, memory, 4 * k, [100]) for k in range(20)]
    fastdl.SGD([*columns, np.ndarray(5, np.float64, memory, 81, [100])], 1)
    with pytest.raises(ValueError, match=r"params\[19\].*params\[20\]"):
        fastdl.SGD([*columns, np.ndarray(5, np.float64, memory, 79, [100])], 1)


def staggered(W):
    cuts = [1 + 7 * k % (len(W) - 1) for k in range(W.shape[1])]
    return [part for k, cut in enumerate(cuts) for part in (W[:cut, k], W[cut:, k])]


def pinwheels(W):
    """Four blocks that turn around a fifth: no straight cut separates them."""
    parts = np.s_[:2, :1], np.s_[2:3, :2], np.s_[1:3, 2:], np.s_[:1, 1:], np.s_[1:2, 1:2]
    return [W[:3, k : k + 3][part] for k in range(0, W.shape[1] - 2, 3) for part in parts]


INTERLEAVED = {
    "columns": lambda W: list(W.T),
    "reversed_columns": lambda W: list(W[::-1, ::-1].T),
    "column_blocks": lambda W: np.hsplit(W, 100),
    "grid": lambda W: [block for band in np.vsplit(W, 4) for block in np.hsplit(band, 100)],
    "fibres": lambda W: [W.reshape(12, 20, 15)[:, i, j] for i in range(20) for j in range(15)],
    "strided_columns": lambda W: [W[:: 1 + k % 4, k] for k in range(300)],
    "diagonals": lambda W: [W.reshape(-1)[k::301] for k in range(301)],
    "staggered": staggered,
    "pinwheels": pinwheels,
}


@pytest.mark.parametrize("split", INTERLEAVED.values(), ids=INTERLEAVED)
def test_interleaved_views_are_not_compared_in_pairs(split, monkeypatch):
    comparisons = []
    shares_memory = np.shares_memory
    monkeypatch.setattr(
        np, "shares_memory", lambda *a, **k: comparisons.append(1) or shares_memory(*a, **k)
    )
    # Parameters and gradients alternate in memory, too.
    memory = np.zeros((12, 300, 2))
    W, dW = memory[..., 0], memory[..., 1]
    dW[...] = 1
    params, grads = split(W), split(dW)
    fastdl.SGD(params, 1).step(grads)
    average = fastdl.EMA()
    average.update(params)
    assert all((param == -1).all() for param in params + average.value)
    assert len(comparisons) <= 15 * len(params)
