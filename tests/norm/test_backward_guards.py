"""Backward gives the gradients of the forward pass that the caller means, or refuses."""

import weakref

import numpy as np
import pytest

import fastdl
from fastdl import caffe
from fastdl.norm import _batchnorm as kernels
from tests import awkward
from tests.checks import assert_same_bits
from tests.norm.oracle import SHAPES_OF_EVERY_PARTITION

every_layer = pytest.mark.parametrize("make", [fastdl.BatchNorm, caffe.BatchNorm, caffe.Scale])
A, B, DY = np.random.default_rng(0).standard_normal((3, 8, 3), np.float32)


def dx_of_new_layer(make, x, dy):
    layer = make(3)
    layer.forward(x, training=True)
    return layer.backward(dy)


def assert_refused(x, saved):
    with pytest.raises(RuntimeError, match="x has changed"):
        fastdl.batchnorm_backward(np.ones(x.shape), saved)


@every_layer
@pytest.mark.parametrize("passes", ["ab<", "ab<b<"])
def test_a_backward_that_may_be_for_an_earlier_forward_is_refused(make, passes):
    layer = make(3)
    for step in passes:
        if step == "<":
            assert_same_bits(layer.backward(DY), dx_of_new_layer(make, B, DY))
        else:
            layer.forward(A if step == "a" else B, training=True)
    with pytest.raises(RuntimeError, match="earlier one"):
        layer.backward(DY)
    with pytest.raises(RuntimeError, match="must follow"):
        layer.backward(DY)
    layer.forward(A, training=True)
    assert_same_bits([layer.backward(DY), layer.backward(DY)], [dx_of_new_layer(make, A, DY)] * 2)


def test_inference_in_between_does_not_hide_an_earlier_forward():
    layer = fastdl.BatchNorm(3)
    for x, training in [(A, True), (A, False), (B, True)]:
        layer.forward(x, training=training)
    layer.backward(DY)
    with pytest.raises(RuntimeError, match="earlier one"):
        layer.backward(DY)


@every_layer
def test_one_forward_can_have_several_backwards(make):
    layer = make(3)
    layer.forward(B, training=True)
    layer.clear_saved()
    for x in (A, B):
        layer.forward(x, training=True)
        with pytest.raises(ValueError, match="dy has shape"):
            layer.backward(DY[:2])
        for dy in (DY, A, B):
            assert_same_bits(layer.backward(dy), dx_of_new_layer(make, x, dy))


@every_layer
def test_a_layer_holds_only_its_last_input(make):
    layer, x = make(3), A.copy()
    first_input = weakref.ref(x)
    layer.forward(x, training=True)
    del x
    layer.forward(B, training=True)
    assert first_input() is None


@every_layer
def test_a_reused_batch_is_refused(make, rng):
    layer = make(3)
    batches = iter(fastdl.Batches(awkward.normal(rng, (16, 3)), batch_size=8, reuse=True))
    layer.forward(next(batches), training=True)
    next(batches)
    with pytest.raises(RuntimeError, match="x has changed"):
        layer.backward(DY)


CHANGES = {
    "product": lambda x: np.matmul(x.copy(), np.ones((x.shape[1],) * 2, x.dtype), out=x),
    "relu": lambda x: np.maximum(x, 0, out=x),
    "shuffle": lambda x: np.random.default_rng(0).shuffle(x),
    "row": lambda x: x[77].fill(0),
    "feature": lambda x: x[:, 5].fill(1),
    "doubled feature": lambda x: np.multiply(x[:, 5], 2, out=x[:, 5]),
    "negated row": lambda x: np.negative(x[77], out=x[77]),
    "last digit": lambda x: np.nextafter(x[9, 9:10], 9, out=x[9, 9:10]),
    "NaN": lambda x: x[9, 9:10].fill(np.nan),
}


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_to_x_are_refused_with_nothing_written(change, frozen, dtype, rng):
    x, out = awkward.normal(rng, (512, 64), dtype), np.full((512, 64), 7, dtype)
    layer = caffe.Scale(64) if frozen else fastdl.BatchNorm(64, relu=True)
    y = layer.forward(x, training=True)
    change(x)
    with pytest.raises(RuntimeError, match="x has changed"):
        layer.backward(y, out=out)
    assert (out == 7).all()
    assert not np.any([layer.dgamma, layer.dbeta])


@pytest.mark.parametrize("shape", SHAPES_OF_EVERY_PARTITION, ids=str)
def test_a_change_to_any_one_value_is_refused(shape, isa, rng):
    x, layer = awkward.normal(rng, shape), fastdl.BatchNorm(shape[1])
    y = layer.forward(x, training=True)
    for index in [x.size - 1, *rng.integers(x.size, size=3)]:
        original = x.flat[index]
        x.flat[index] += 1
        with pytest.raises(RuntimeError, match="x has changed"):
            layer.backward(y)
        x.flat[index] = original
    assert not np.any([layer.dgamma, layer.dbeta])
    expected = fastdl.batchnorm_backward(y, fastdl.batchnorm_forward(x)[1])
    assert_same_bits((layer.backward(y), layer.dgamma, layer.dbeta), expected)


@pytest.mark.parametrize("background", [0, -1])
@pytest.mark.parametrize("width", [10, 100, 10_000])
def test_another_batch_of_one_hot_rows_is_refused(width, background, rng):
    x = np.full((32, width), background, np.float32)
    x[range(32), rng.integers(width, size=32)] = 1
    _, saved = fastdl.batchnorm_forward(x)
    x[...] = x[::-1]
    assert_refused(x, saved)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", ">f4", "f8", "g"])
@pytest.mark.parametrize("layout", awkward.WRITABLE.values(), ids=awkward.WRITABLE)
def test_x_is_checked_in_any_dtype_and_layout(layout, dtype):
    x = layout(np.zeros((9, 4, 5), dtype))
    y, saved = fastdl.batchnorm_forward(x)
    fastdl.batchnorm_backward(y, saved)
    x[3, 2, 1] = 1
    assert_refused(x, saved)


def test_nan_in_x_is_not_a_change():
    _, saved = fastdl.batchnorm_forward(np.full((40, 2), np.nan))
    assert fastdl.batchnorm_backward(np.ones((40, 2)), saved)[2].tolist() == [40, 40]


def test_a_caller_that_guards_x_can_turn_the_check_off():
    x = A.copy()
    unchecked = kernels.forward(x, detect_changes=False)[1]
    rebound = kernels.forward(x)[1]._with_x(x)
    x[0] = 0
    assert_same_bits(kernels.backward(DY, unchecked), kernels.backward(DY, rebound))
