import numpy as np
import pytest

import fastdl
from tests import awkward
from tests.checks import assert_same_bits, peak_allocation
from tests.norm.oracle import problem


@pytest.mark.parametrize("out_layout", awkward.WRITABLE.values(), ids=awkward.WRITABLE)
@pytest.mark.parametrize("layout", awkward.WRITABLE.values(), ids=awkward.WRITABLE)
def test_out_takes_the_same_result(layout, out_layout, rng):
    x, gamma, beta, dy = problem(rng, (5, 3, 40), np.float32)
    x, out = layout(x), out_layout(np.zeros_like(x))
    y, saved = fastdl.batchnorm_forward(x, gamma, beta)
    assert fastdl.batchnorm_forward(x, gamma, beta, out=out)[0] is out
    assert_same_bits(out, y)
    gradients = fastdl.batchnorm_backward(dy, saved)
    assert_same_bits(fastdl.batchnorm_backward(layout(dy), saved, out=out), gradients)
    out[...] = dy
    assert_same_bits(fastdl.batchnorm_backward(out, saved, out=out), gradients)
    y = fastdl.batchnorm_inference(x, gamma, beta, saved.mean, saved.var)
    assert fastdl.batchnorm_inference(x, gamma, beta, saved.mean, saved.var, out=x) is x
    assert_same_bits(x, y)


@pytest.mark.parametrize("layout", awkward.READABLE.values(), ids=awkward.READABLE)
def test_per_feature_arrays_have_any_layout(layout, dtype, rng):
    x, vectors = rng.normal(size=(3, 1100, 2)), rng.uniform(1, 2, (4, 1100)).astype(dtype)
    actual = fastdl.batchnorm_inference(x, *(layout(v.reshape(1, -1, 1)) for v in vectors))
    np.testing.assert_allclose(
        actual, fastdl.reference.batchnorm_inference(x, *vectors), atol=1e-14
    )


def test_backward_ignores_later_changes_to_the_parameters_and_the_shape_of_x(rng):
    x, gamma, beta, dy = problem(rng, (6, 4), np.float32)
    _, saved = fastdl.batchnorm_forward(x, gamma, beta, relu=True)
    expected = fastdl.batchnorm_backward(dy, saved)
    gamma[:], beta[:] = 9, 9
    x.resize(2, 12)
    with pytest.raises(ValueError, match="read-only"):
        saved.mean[0] = 0
    assert_same_bits(fastdl.batchnorm_backward(dy, saved), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mean": np.zeros(2)}, ValueError, "mean has shape"),
        ({"var": np.ones(4)}, ValueError, "var has shape"),
        ({"gamma": np.ones((3, 1))}, ValueError, "gamma has shape"),
        ({"beta": 0.0}, ValueError, "beta has shape"),
        ({"var": None}, ValueError, "both mean and var"),
        ({"var": [1, -1, 1]}, ValueError, r"var\[1\]"),
        ({"x": np.ones(3)}, ValueError, "2 or more dimensions"),
        ({"x": np.ones((3, 3), complex)}, TypeError, "real numbers"),
        ({"x": np.ma.ones((3, 3))}, TypeError, "masked"),
        ({"x": np.ones((2, 3))}, ValueError, "out has shape"),
        ({"x": np.ones((3, 3), np.float32)}, TypeError, "out must be float32"),
        ({"axis": 2}, ValueError, "axis 2"),
        ({"axis": 1.0}, TypeError, "axis"),
        ({"eps": -1}, ValueError, "eps"),
    ],
)
@pytest.mark.parametrize("function", [fastdl.batchnorm_forward, fastdl.batchnorm_inference])
def test_bad_arguments_write_nothing(function, arguments, error, message):
    out = np.full((3, 3), 7.0)
    good = {"x": np.eye(3), **dict.fromkeys(["gamma", "beta", "mean", "var"], np.ones(3))}
    with pytest.raises(error, match=message):
        function(**good | arguments, out=out)
    assert (out == 7).all()


def test_overlaps_are_refused():
    x, dy, ones = np.eye(3), np.eye(3), np.ones(3)
    _, saved = fastdl.batchnorm_forward(x)
    for call in (
        lambda: fastdl.batchnorm_forward(x, out=x),
        lambda: fastdl.batchnorm_forward(x, dy[0], out=dy),
        lambda: fastdl.batchnorm_inference(x, None, None, ones, ones, out=x.T),
        lambda: fastdl.batchnorm_backward(dy, saved, out=x),
        lambda: fastdl.batchnorm_backward(dy, saved, out=dy[::-1]),
    ):
        with pytest.raises(ValueError, match="shares memory"):
            call()


def test_backward_checks_its_arguments():
    y, saved = fastdl.batchnorm_forward(np.eye(3))
    with pytest.raises(ValueError, match="dy has shape"):
        fastdl.batchnorm_backward(y[:2], saved)
    for wrong in (None, (y, saved), fastdl.Saved.__new__(fastdl.Saved)):
        with pytest.raises(TypeError, match="saved"):
            fastdl.batchnorm_backward(y, wrong)


def test_one_value_per_feature_is_refused_with_advice():
    with pytest.raises(ValueError, match="merge_last"):
        fastdl.batchnorm_forward(np.ones((1, 3)))
    assert fastdl.batchnorm_forward([[3.0]], mean=[1], var=[4], eps=0)[0] == 1


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (2, 3, 0)])
def test_empty_batches(shape):
    y, saved = fastdl.batchnorm_forward(np.ones(shape))
    dx, dgamma, dbeta = fastdl.batchnorm_backward(y, saved)
    assert y.shape == dx.shape == shape
    assert dgamma.tolist() == dbeta.tolist() == [0] * shape[1]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_no_transposed_copy_is_made(axes):
    x = np.ones((20, 30, 40, 50), np.float32).transpose(axes)
    dy = np.ones(x.shape, np.float32)

    def both_passes():
        y, saved = fastdl.batchnorm_forward(x, relu=True)
        return y, fastdl.batchnorm_backward(dy, saved)

    assert peak_allocation(both_passes) < 2.01 * x.nbytes
