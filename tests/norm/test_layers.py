import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdl
from fastdl import caffe
from tests.checks import assert_same_bits
from tests.norm.oracle import problem

FIRST, SECOND = np.float32([[0], [2]]), np.float32([[2], [6]])


def trained(layer, *batches):
    for batch in batches:
        layer.forward(batch, training=True)
    return layer


@pytest.mark.parametrize(
    ("settings", "mean", "var"),
    [
        ({}, 0.49, 0.81 + 0.18 + 0.8),
        ({"unbiased": False}, 0.49, 0.81 + 0.09 + 0.4),
        ({"decay": 0}, 4, 8),
        ({"decay": None}, 2.5, 5),
    ],
)
def test_running_statistics(settings, mean, var, dtype):
    layer = trained(fastdl.BatchNorm(1, dtype=dtype, **settings), FIRST, FIRST[:0], SECOND)
    assert_allclose([layer.running_mean, layer.running_var], [[mean], [var]], rtol=1e-6)
    expected = (SECOND - mean) / np.sqrt(var + 1e-5)
    assert_allclose(layer.forward(SECOND, training=False), expected, rtol=1e-6)
    assert layer.num_batches == 2


@pytest.mark.parametrize("make", [fastdl.BatchNorm, caffe.BatchNorm])
@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e30])
def test_a_bad_batch_leaves_no_trace(make, bad):
    first, second = np.hstack([FIRST, FIRST]), np.hstack([SECOND, SECOND])
    layer = trained(make(2), first)
    with pytest.raises(FloatingPointError, match="feature 1"):
        layer.forward(np.float32([[1, 1], [2, bad]]), training=True)
    with pytest.raises(RuntimeError, match="must follow"):
        layer.backward(first)
    expected = trained(make(2), first, second).state_dict()
    assert_same_bits(trained(layer, second).state_dict(), expected)


def test_an_optimizer_can_hold_the_arrays(rng):
    x, gamma, beta, dy = problem(rng, (3, 8), np.float32, axis=0)
    layer = fastdl.BatchNorm(3, axis=0, relu=True)
    optimizer, grads = fastdl.SGD([layer.gamma, layer.beta], 1), [layer.dgamma, layer.dbeta]
    layer.load_state_dict(layer.state_dict() | {"gamma": gamma})
    layer.beta = beta
    y, saved = fastdl.batchnorm_forward(x, gamma, beta, axis=0, relu=True)
    dx, dgamma, dbeta = fastdl.batchnorm_backward(dy, saved)
    for _ in range(2):
        assert_same_bits([layer.forward(x, training=True), layer.backward(dy)], [y, dx])
    optimizer.step(grads)
    assert_same_bits([layer.gamma, layer.beta], [gamma - dgamma, beta - dbeta])


def test_backward_after_inference_is_refused():
    layer = trained(fastdl.BatchNorm(1), FIRST)
    layer.forward(SECOND, training=False)
    with pytest.raises(RuntimeError, match="training=True"):
        layer.backward(SECOND)


def test_recomputing_pools_batches_exactly(rng):
    x = np.sort(problem(rng, (100, 3, 2), float)[0], axis=0)
    layer = trained(fastdl.BatchNorm(3, dtype=float), x)
    layer.recompute_statistics(np.split(x, [1, 1, 70]))
    assert_allclose(layer.running_mean, x.mean((0, 2)), rtol=1e-13)
    assert_allclose(layer.running_var, x.var((0, 2), ddof=1), rtol=1e-13)
    layer.reset_statistics()
    assert_same_bits(layer.state_dict(), fastdl.BatchNorm(3, dtype=float).state_dict())


@pytest.mark.parametrize(
    "layer",
    [
        fastdl.BatchNorm(1, decay=None, eps=0.5, relu=True),
        caffe.BatchNorm(1, moving_average_fraction=0.5),
        caffe.Scale(1, bias_term=True),
    ],
    ids=repr,
)
def test_copies_train_like_the_original(layer):
    loaded = type(layer)(1)
    loaded.load_state_dict(trained(layer, FIRST).state_dict())
    clones = [loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    expected = trained(layer, SECOND).state_dict()
    assert_same_bits([trained(clone, SECOND).state_dict() for clone in clones], [expected] * 3)


@pytest.mark.parametrize("change", [{"running_var": np.ones(2)}, {"decay": 2}, {"other": 1}])
def test_a_bad_state_changes_nothing(change):
    layer, other = fastdl.BatchNorm(1), trained(fastdl.BatchNorm(1, eps=1), FIRST)
    with pytest.raises(ValueError, match=next(iter(change))):
        layer.load_state_dict(other.state_dict() | change)
    assert_same_bits(layer.state_dict(), fastdl.BatchNorm(1).state_dict())


def test_caffe_adds_each_batch_with_a_weight_of_one():
    layer = trained(caffe.BatchNorm(1), FIRST, SECOND)
    assert_allclose(layer.blobs, [[4.999], [9.998], [1.999]], rtol=1e-6)
    assert_allclose([layer.mean, layer.var], [[4.999 / 1.999], [9.998 / 1.999]], rtol=1e-6)


def test_caffe_trains_on_one_value():
    layer = caffe.BatchNorm(1)
    assert layer.forward([[3.0]], training=True) == 0
    assert_allclose(layer.blobs, [[3], [0], [1]])


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use_global_stats", [None, False, True])
def test_caffe_chooses_its_statistics(use_global_stats, training):
    layer = caffe.BatchNorm(1, eps=0, use_global_stats=use_global_stats)
    layer.blobs = [np.zeros((1, 1, 1, 1)), [8], 2]
    stored = not training if use_global_stats is None else use_global_stats
    assert layer.forward(SECOND, training=training).tolist() == (
        [[1], [3]] if stored else [[-1], [1]]
    )
    assert layer.backward([[1], [1]]).tolist() == [[0.5 * stored]] * 2
    assert (layer.blobs[2] == 2) == stored


def test_caffe_refuses_what_it_cannot_use():
    layer = caffe.BatchNorm(2)
    for blobs in ([[1, 1], [1, 1]], [[1, 1], [1, 1, 1], [1]]):
        with pytest.raises(ValueError, match="blob"):
            layer.blobs = blobs
    with pytest.raises(ValueError, match="1 features"):
        layer.forward(FIRST, training=True)
    with pytest.raises(ValueError, match="no stored statistics"):
        layer.forward(np.eye(2), training=False)
    assert not any(blob.any() for blob in layer.blobs)


@pytest.mark.parametrize("bias_term", [False, True])
def test_caffes_pair_is_batchnorm(bias_term, rng):
    x, gamma, beta, dy = problem(rng, (4, 3, 5), float)
    norm, scale = caffe.BatchNorm(3), caffe.Scale(3, bias_term=bias_term, dtype=float)
    scale.blobs = [gamma, beta][: 1 + bias_term]
    y, saved = fastdl.batchnorm_forward(x, gamma, beta * bias_term)
    dx, *diffs = fastdl.batchnorm_backward(dy, saved)
    assert_allclose(scale.forward(norm.forward(x, training=True)), y, atol=1e-13)
    assert_allclose(norm.backward(scale.backward(dy)), dx, atol=1e-13)
    assert_allclose(scale.diffs, diffs[: 1 + bias_term], atol=1e-13)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("layout", "shape", "product"),
    [
        ("in_out", (4, 3), "ni,io->no"),
        ("out_in", (3, 4), "ni,oi->no"),
        ("in_out", (2, 2, 4, 3), "ni,hwio->nohw"),
        ("out_in", (3, 4, 2, 2), "ni,oihw->nohw"),
    ],
)
def test_folding_keeps_the_function(layout, shape, product, has_bias, rng):
    x, weight, bias = rng.normal(size=(9, 4)), rng.normal(size=shape), rng.normal(size=3) * has_bias

    def apply(weight, bias):
        return (np.einsum(product, x, weight).swapaxes(1, -1) + bias).swapaxes(1, -1)

    z = apply(weight, bias)
    own, norm = trained(fastdl.BatchNorm(3), z), trained(caffe.BatchNorm(3), z)
    scale = caffe.Scale(3, bias_term=True)
    own.gamma, own.beta = scale.blobs = rng.normal(size=(2, 3))
    for layer, expected in [
        (own, own.forward(z, training=False)),
        (norm, norm.forward(z, training=False)),
        ((norm, scale), scale.forward(norm.forward(z, training=False))),
    ]:
        folded = fastdl.fold_batchnorm(weight, bias if has_bias else None, layer, layout=layout)
        assert_allclose(apply(*folded), expected, atol=1e-13)


def test_folding_checks_the_layout():
    with pytest.raises(ValueError, match="has 4 outputs"):
        fastdl.fold_batchnorm(np.ones((4, 3)), None, fastdl.BatchNorm(3), layout="out_in")


def test_an_optimizer_can_hold_caffes_blobs():
    scale = trained(caffe.Scale(1), SECOND)
    scale.backward([[1], [1]])
    fastdl.SGD(scale.blobs, 1).step(scale.diffs)
    assert scale.gamma == -7


@pytest.mark.parametrize("batches", [SECOND, [(FIRST, SECOND)]], ids=["array", "with targets"])
def test_recomputing_refuses_what_is_not_batches_of_inputs(batches):
    with pytest.raises(TypeError, match="pass"):
        fastdl.BatchNorm(1).recompute_statistics(batches)
