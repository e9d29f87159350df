import zlib

import numpy as np
import pytest
from scipy import stats

from fastdl import init
from fastdl.reference.draw import draw


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize(
    ("shape", "layout", "fan_in", "fan_out"),
    [
        ((200, 500), "in_out", 200, 500),
        ((200, 500), "out_in", 500, 200),
        ((3, 3, 60, 200), "in_out", 540, 1800),
        ((200, 60, 3, 3), "out_in", 540, 1800),
    ],
)
def test_variances(shape, layout, fan_in, fan_out, distribution, dtype):
    variances = {init.xavier: 1 / fan_in, init.he: 2 / fan_in, init.glorot: 2 / (fan_in + fan_out)}
    for initializer, variance in variances.items():
        weights = initializer(shape, layout=layout, distribution=distribution, rng=0, dtype=dtype)
        assert (weights.shape, weights.dtype) == (shape, dtype)
        assert np.mean(weights**2) == pytest.approx(variance, rel=0.02)
        assert abs(weights.mean()) < 0.02 * variance**0.5
        assert (abs(weights).max() < 1.001 * (3 * variance) ** 0.5) == (distribution == "uniform")


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_equals_the_reference(distribution, isa, dtype, threads):
    state = np.random.default_rng(3).bit_generator.random_raw()
    expected = draw(40_001, state, 1, distribution == "normal")
    for size in [*range(1, 70), 40_001]:
        options = {"distribution": distribution, "rng": 3, "dtype": dtype}
        weights = init.xavier((1, size), layout="in_out", **options)[0]
        np.testing.assert_allclose(weights, expected[:size], np.finfo(dtype).eps, 1e-14)


def test_normal_weights_are_normal_and_independent():
    weights = init.xavier((1, 10**6), layout="in_out", rng=0, dtype=np.float64)[0]
    assert stats.kstest(weights, "norm").pvalue > 0.01
    assert stats.kurtosis(weights) == pytest.approx(0, abs=0.02)
    for values in (weights, weights**2):
        assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.004


def test_every_instruction_set_draws_the_same_bits(isa):
    weights = init.he((9, 111), layout="in_out", rng=0, dtype=np.float64)
    assert zlib.crc32(weights.tobytes()) == 0xDEADBDBD


def test_a_generator_advances_and_a_seed_repeats(rng):
    first, second, seeded = (init.he((2, 2), layout="in_out", rng=each) for each in (rng, rng, 0))
    assert (first != second).all()
    assert (first == seeded).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layout": "auto"}, "layout"),
        ({"shape": 5}, "2 or more"),
        ({"shape": (2, 0)}, "shape"),
        ({"dtype": int}, "dtype"),
        ({"distribution": "gauss"}, "distribution"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        init.he(**{"shape": (2, 2), "layout": "in_out"} | arguments)
