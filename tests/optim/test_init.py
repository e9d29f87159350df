import numpy as np
import pytest

from fastdl import init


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
    for draw, variance in variances.items():
        weights = draw(shape, layout=layout, distribution=distribution, rng=0, dtype=dtype)
        assert (weights.shape, weights.dtype) == (shape, dtype)
        assert np.mean(weights**2) == pytest.approx(variance, rel=0.02)
        assert abs(weights.mean()) < 0.02 * variance**0.5
        assert (abs(weights).max() < 1.001 * (3 * variance) ** 0.5) == (distribution == "uniform")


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
