import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import fastdl
from tests import awkward
from tests.checks import assert_same_bits
from tests.norm.oracle import SHAPES_OF_EVERY_PARTITION, assert_within_bounds, problem


@pytest.mark.parametrize("shape", SHAPES_OF_EVERY_PARTITION, ids=str)
def test_every_partition(shape, isa, dtype, rng):
    assert_within_bounds(*problem(rng, shape, dtype), relu=len(shape) % 2 == 0)


@given(
    shape=awkward.shapes(min_dims=2, max_dims=5, min_side=1),
    layout=awkward.readable,
    dy_layout=awkward.readable,
    relu=st.booleans(),
    axis=st.integers(-2, 4),
    rng=awkward.generators,
)
def test_any_axis_and_layout(shape, layout, dy_layout, relu, axis, rng, isa, dtype):
    assume(axis < len(shape) and np.prod(shape) > shape[axis])
    x, gamma, beta, dy = problem(rng, shape, dtype, axis)
    assert_within_bounds(x, gamma, beta, dy_layout(dy), axis, relu=relu, layout=layout)


def test_every_tail(isa, dtype, rng):
    guarded = awkward.WRITABLE["guarded"]
    for length in range(1, 131):
        for shape in [(11, length), (3, 2, length), (length + 1, 3)]:
            x, gamma, beta, dy = problem(rng, shape, dtype)
            assert_within_bounds(x, gamma, beta, guarded(dy), layout=guarded)


HARD = {
    "large mean": lambda noise: 1e4 + 0.1 * noise,
    "constant": lambda noise: np.full_like(noise, 1000.1),
    "zero": np.zeros_like,
    "wild first row": lambda noise: np.concatenate([1e6 + noise[:1], noise[1:]]),
    "sorted": lambda noise: np.sort(noise, axis=0) + 50,
    "sparse": lambda noise: 1e3 * (noise > 3),
    "heavy tails": lambda noise: 1 / noise**3,
    "two levels": lambda noise: np.where(noise > 0, 0.1, 0.7),
}


@pytest.mark.parametrize("shape", [(5000, 70), (20, 70, 250)], ids=str)
@pytest.mark.parametrize("kind", HARD)
def test_hard_data(kind, shape, isa, dtype, rng):
    _, gamma, beta, dy = problem(rng, shape, dtype)
    assert_within_bounds(HARD[kind](rng.standard_normal(shape)).astype(dtype), gamma, beta, dy)


@pytest.mark.parametrize("shape", [(300, 5), (4, 5, 75), (60_000, 5)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("f4", 3e38), ("f4", 1e30), ("f4", 1e19), ("f4", 1e-22), ("f4", 1e-30), ("f8", 1e154)],
)
def test_values_whose_squares_leave_the_dtype(shape, dtype, size, isa, rng):
    _, gamma, beta, dy = problem(rng, shape, dtype)
    x = rng.uniform(-1, 1, shape)
    x[:, 1:] *= size
    assert_within_bounds(x.astype(dtype), gamma, beta, dy * (1e6 if size > 1 else 1), eps=0)


def test_a_variance_beyond_float64_is_an_error(isa):
    with pytest.raises(FloatingPointError, match="variance"):
        fastdl.batchnorm_forward([[1e200], [-1e200]])
    assert fastdl.batchnorm_forward([[1e308], [1e308]])[1].var == 0


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_value_spoils_only_its_feature(bad, isa, rng):
    x = awkward.normal(rng, (50, 3))
    expected, _ = fastdl.batchnorm_forward(x, relu=True)
    x[7, 1], expected[:, 1] = bad, np.nan
    assert_same_bits(fastdl.batchnorm_forward(x, relu=True)[0], expected)


def test_small_variances_beside_large_means(isa):
    x = np.float32(1e4 + np.array([[-1], [0], [1], [0]]) / 8)
    assert fastdl.batchnorm_forward(x)[1].var == 0.0078125
    var = fastdl.batchnorm_forward(1e8 + np.array([[0], [1], [2]]))[1].var
    assert var == pytest.approx(2 / 3, rel=1e-15)


def test_a_mean_of_ten_thousand(isa, rng):
    x = rng.normal(1e4, 0.1, (4096, 16)).astype(np.float32)
    expected, _ = fastdl.reference.batchnorm_forward(x.astype(float))
    assert abs(fastdl.batchnorm_forward(x)[0] - expected).max() < 1e-6


def test_a_constant_gives_exactly_beta(isa):
    y, _ = fastdl.batchnorm_forward(np.full((37, 1), 1234567, np.float32), beta=[0.5])
    assert (y == 0.5).all()


@pytest.mark.parametrize("order", "CF")
def test_the_mean_of_many_rows(order, isa):
    _, saved = fastdl.batchnorm_forward(np.full((2**18, 2), 1000.1, np.float32, order))
    assert (saved.mean == np.float32(1000.1)).all()


@pytest.mark.parametrize("shape", [(5_000_000, 1), (2100, 2001), (6, 14, 50_001)], ids=str)
def test_outputs_too_large_for_the_cache(shape, isa, rng):
    x, gamma, beta, dy = problem(rng, shape, np.float32)
    y, saved = fastdl.batchnorm_forward(x, gamma, beta)
    dx, *_ = fastdl.batchnorm_backward(dy, saved)
    # In place, stores go through the cache; above, they bypassed it.
    assert_same_bits(fastdl.batchnorm_backward(dy, saved, out=dy)[0], dx)
    fastdl.batchnorm_inference(x, gamma, beta, saved.mean, saved.var, out=x)
    np.testing.assert_allclose(y, x, rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", [*SHAPES_OF_EVERY_PARTITION, (600, 9000)], ids=str)
def test_threads_do_not_change_a_bit(shape, rng):
    x, gamma, beta, dy = problem(rng, shape, np.float32)
    results = []
    for count in (1, 2, 3, 3):
        fastdl.set_num_threads(count)
        y, saved = fastdl.batchnorm_forward(x, gamma, beta)
        results.append([y, saved.mean, saved.var, *fastdl.batchnorm_backward(dy, saved)])
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.parametrize("shape", [(50, 3), (2, 3, 40)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "x_size", "gamma_size", "dy_size"),
    [
        ("f4", 1e19, 1, 1e20),
        ("f4", 1e20, 1, 1e33),
        ("f4", 1e-30, 1, 1e-16),
        ("f4", 1e-40, 1e-3, 1e-5),
        ("f4", 1e-3, 1e37, 1e-6),
        ("f4", 1e19, 1e-26, 1e20),
        ("f8", 1e150, 1, 1e160),
    ],
)
def test_extreme_scales_in_both_passes(shape, dtype, x_size, gamma_size, dy_size, isa, rng):
    x, gamma, beta, dy = problem(rng, shape, float)
    arrays = x * x_size, gamma * gamma_size, beta * gamma_size, dy * dy_size
    assert_within_bounds(*(array.astype(dtype) for array in arrays), eps=0)


@pytest.mark.parametrize(("mean", "var"), [(-3e38, 1e30), (-3e38, 100), (1e39, 1e30)])
def test_a_frozen_mean_far_from_the_data(mean, var, isa):
    y, saved = fastdl.batchnorm_forward(np.float32([[3e38]]), mean=[mean], var=[var], eps=0)
    dx, dgamma, _ = fastdl.batchnorm_backward([[1]], saved)
    expected = (3e38 - mean) / var**0.5
    np.testing.assert_allclose([y[0], dgamma, dx[0]], [[expected], [expected], [var**-0.5]], 1e-6)


@pytest.mark.parametrize("value", [0, 1, 1e30])
def test_a_constant_with_hardly_any_eps(value, isa):
    assert not fastdl.batchnorm_forward(np.full((3, 1), value, np.float32), eps=1e-80)[0].any()


@pytest.mark.parametrize("size", [1e-161, 1e-170])
def test_a_variance_below_float64_is_an_error_unless_eps_hides_it(size, isa):
    x = np.array([[-1], [1]]) * size
    with pytest.raises(FloatingPointError, match="variance"):
        fastdl.batchnorm_forward(x, eps=0)
    np.testing.assert_allclose(fastdl.batchnorm_forward(x, eps=1)[0], x, rtol=1e-15)
