"""Misuse may raise anything it likes, but must not crash the interpreter or leak."""

import contextlib
import copy
import gc
import inspect
import pickle
import sys
import warnings

import numpy as np
import pytest

import fastdl
from tests import awkward
from tests.checks import run_python

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def odd_values():
    yield from (
        None,
        True,
        -1,
        0,
        2,
        2**31,
        2**63,
        -(2**70),
        np.nan,
        np.inf,
        0.5,
        1j,
        "x",
        b"x",
        ...,
    )
    yield from ([], {}, (), [None], {"a": 1}, [[1], [1, 2]], (0, 2**40), len, np.float32)
    yield from (
        np.zeros(shape, np.float32) for shape in [(), (0,), (0, 3), (4, 0), (3,), (1,) * 32]
    )
    yield from (layout(X) for layout in awkward.READABLE.values())
    yield from (X.astype(dtype) for dtype in (object, str, "m8[s]", complex, bool, np.longdouble))
    yield np.zeros((4, 3), "V0")


def calls():
    """Each public call, with good arguments of its own."""
    x, v, y = X.copy(), np.ones(3, np.float32), [0, 1, 0, 1]
    state, (_, saved) = list(np.ones((3, 4, 3), np.float32)), fastdl.batchnorm_forward(X)
    layer, scaler = fastdl.BatchNorm(3), fastdl.Standardizer().fit(X)
    layer.forward(X, training=True)
    net = fastdl.MLP(2, seed=0).fit(X, y, 0)
    return [
        *((kind, x, 0.1) for kind in (fastdl.SGD, fastdl.Momentum, fastdl.RMSprop, fastdl.Adam)),
        (fastdl.Adam(x).step, X),
        (fastdl.sgd_update, x, X, state[0], 1, {"lr": 1, "momentum": 0.5}),
        (fastdl.rmsprop_update, x, X, state[0], {"lr": 1}),
        (fastdl.adam_update, x, X, *state[:2], 1, {"lr": 1}),
        (fastdl.batchnorm_forward, x, v, v),
        (fastdl.batchnorm_backward, x, saved),
        (fastdl.batchnorm_inference, x, v, v, v, v),
        (layer.forward, x, {"training": True}),
        (layer.backward, x),
        (fastdl.fold_batchnorm, x, v, layer, {"layout": "in_out"}),
        (fastdl.caffe.BatchNorm(3).forward, x, {"training": True}),
        (fastdl.caffe.Scale(3).forward, x),
        (scaler.partial_fit, x),
        (scaler.transform, x),
        (fastdl.EMA().update, x),
        (fastdl.take, x, [1, 0]),
        (fastdl.shuffle, x, x),
        (fastdl.Batches, x, x, {"batch_size": 3, "seed": 0}),
        (fastdl.set_num_threads, 2),
        (net.predict, x),
        (net.evaluate, x, y),
    ]


@contextlib.contextmanager
def any_error():
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.simplefilter("ignore")
        yield


def still_works():
    return fastdl.batchnorm_forward([[1.0], [3.0]], eps=0)[0].tolist() == [[-1], [1]]


NAMES = [function.__qualname__ for function, *_ in calls()]
every_call = pytest.mark.parametrize("index", range(len(NAMES)), ids=NAMES)


@every_call
def test_any_value_for_any_argument(index):
    function, *good = calls()[index]
    keywords = good.pop() if isinstance(good[-1], dict) else {}
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    function(*good, **keywords)
    for odd in odd_values():
        attempts = [([*good[:k], odd, *good[k + 1 :]], keywords) for k in range(len(good))]
        for arguments, options in attempts + [(good, keywords | {name: odd}) for name in named]:
            with any_error():
                result = function(*arguments, **options)
                if isinstance(result, fastdl.Batches):
                    list(result)
                elif isinstance(result, fastdl.Optimizer):
                    result.step(X)
    assert still_works()


def stateful():
    def train(layer):
        layer.backward(layer.forward(X, training=True))

    return [
        (fastdl.Adam([X.copy()], fastdl.schedules.cosine(1, 5)), lambda each: each.step([X])),
        (fastdl.EMA(), lambda each: each.update([X])),
        (fastdl.BatchNorm(3), train),
        (fastdl.caffe.BatchNorm(3), train),
        (fastdl.Standardizer(), lambda each: each.partial_fit(X).transform(X)),
        (fastdl.Batches(X, batch_size=3), list),
    ]


def tampered(state):
    """Each state that differs from this one by one odd value, at any depth."""
    for key in state if isinstance(state, dict) else range(len(state)):
        inner = tampered(state[key]) if isinstance(state[key], dict | list) else []
        for value in [*odd_values(), *inner]:
            changed = copy.copy(state)
            changed[key] = value
            yield changed


@pytest.mark.parametrize("index", range(len(stateful())))
def test_any_value_anywhere_in_a_state(index):
    good, use = stateful()[index]
    use(good)
    for state in tampered(good.state_dict()):
        victim = copy.deepcopy(good)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                victim.load_state_dict(state)
        except Exception:
            assert pickle.dumps(victim.state_dict()) == pickle.dumps(
                copy.deepcopy(good).state_dict()
            )
        with any_error():
            use(victim)


def test_arrays_that_were_resized_or_locked_later_are_refused():
    changes = [
        lambda array: array.resize(array.size + 5, refcheck=False),
        lambda array: array.resize(1, array.size),
        lambda array: array.setflags(write=False),
    ]
    for change in changes:
        optimizer, layer = fastdl.Adam(X.copy()), fastdl.BatchNorm(3)
        net = fastdl.MLP(2, seed=0).fit(X, [0, 1, 0, 1], 1)
        layer.forward(X, training=True)
        for array in (optimizer.params, layer.dgamma, net.params["biases"][-1]):
            change(array)
        with pytest.raises(ValueError, match="params"):
            optimizer.step(X)
        with pytest.raises(ValueError, match="gradient"):
            layer.backward(X)
        with pytest.raises(ValueError, match="bias"):
            net.fit(X, [0, 1, 0, 1], 1)


@pytest.mark.parametrize("kind", [fastdl.Adam, fastdl.Saved, fastdl.Batches, fastdl.BatchNorm])
def test_objects_that_were_never_initialized(kind):
    blank = kind.__new__(kind)
    for name in dir(blank):
        for arguments in [(), (X,)] * (not name.startswith("_")):
            with any_error():
                getattr(blank, name)(*arguments)
    assert still_works()


def test_absurd_sizes_are_refused():
    vast = np.broadcast_to(np.float32(1), (2**30, 2**30))
    for call in (
        lambda: fastdl.batchnorm_forward(vast),
        lambda: fastdl.take(vast, np.zeros(2**20, int)),
        lambda: fastdl.permutation(2**50),
        lambda: fastdl.EMA().update(vast),
    ):
        with pytest.raises((MemoryError, ValueError)):
            call()


@every_call
def test_no_call_keeps_a_reference(index):
    function, *good = calls()[index]
    keywords = good.pop() if isinstance(good[-1], dict) else {}
    watched, counts = [*good, X.dtype, np.dtype(float), np.dtype(np.int64)], []
    for _ in range(2):
        for _ in range(50):
            function(*good, **keywords)
            with any_error():
                function(*good[:-1], "x", **keywords)
        gc.collect()
        counts.append([sys.getrefcount(each) for each in watched if not isinstance(each, int)])
    assert counts[0] == counts[1]


@pytest.mark.measures_memory
def test_a_million_steps_leak_nothing():
    code = """
        import resource, sys, numpy as np, fastdl
        X = np.random.default_rng(0).standard_normal((4000, 3), np.float32)
        layer, ema = fastdl.BatchNorm(3), fastdl.EMA()
        optimizer = fastdl.Adam({"layer": layer.params, "W": np.ones((3, 4))}, max_grad_norm=1)
        batches, marks = fastdl.Batches(X, X, batch_size=4, seed=0), []
        for epoch in range(1010):
            for x, dy in batches:
                layer.forward(x, training=True)
                optimizer.step({"layer": layer.grads, "W": layer.backward(dy).T})
                ema.update(layer.params)
            if epoch in (9, 1009):
                marks.append((resource.getrusage(0).ru_maxrss, sys.getallocatedblocks()))
        print(optimizer.steps, *np.diff(marks, axis=0)[0])
    """
    steps, kilobytes, blocks = map(int, run_python(code).stdout.split())
    assert steps > 10**6
    assert kilobytes / (1024 if sys.platform == "darwin" else 1) < 1000  # A byte a step.
    assert blocks < 100
