"""BatchNorm in extended precision, and the error bounds that the docs state."""

import numpy as np

import fastdl

# In units of rounding: the dtype's eps, times the size of the terms that make up the result.
UNITS = 4

# These cover columns, folded rows, short and long runs, groups, parts and cut runs.
SHAPES_OF_EVERY_PARTITION = [
    (64, 100),
    (2, 5000),
    (4099, 3),
    (100_003, 7),
    (700, 1030),
    (300_000, 1),
    (9, 300, 2, 2),
    (2001, 5, 3, 5),
    (19, 70, 7, 7),
    (5, 3, 33, 33),
    (3000, 2, 49),
    (1, 2, 150_001),
    (2, 3, 4, 5, 6),
]


def assert_within_bounds(x, gamma, beta, dy, axis=1, eps=1e-5, relu=False, layout=np.asarray):
    y, saved = fastdl.batchnorm_forward(layout(x), gamma, beta, axis=axis, eps=eps, relu=relu)
    dx, dgamma, dbeta = fastdl.batchnorm_backward(dy, saved)
    assert y.dtype == dx.dtype == x.dtype
    unit = UNITS * np.finfo(x.dtype).eps

    def rows(array):
        packed = np.ascontiguousarray(np.moveaxis(array, axis, 0), np.longdouble)
        return packed.reshape(len(packed), -1)

    def mean_of(array):
        return array.mean(axis=1, keepdims=True)

    def check(actual, expected, size):
        assert (abs(actual - expected) <= unit * size).all(), np.max(abs(actual - expected) / size)

    g, b, delta, n = rows_of(gamma), rows_of(beta), rows(dy), x.size // len(gamma)
    centred = rows(x) - mean_of(rows(x))
    centred -= mean_of(centred)
    var = mean_of(centred**2)
    r = 1 / np.sqrt(var + eps)
    x_hat = centred * r
    mean = mean_of(rows(x))
    check(rows_of(saved.mean), mean, np.sqrt(var) + abs(mean) * 2.0**-52 / unit)
    check(rows_of(saved.var), var, var)
    expected = g * x_hat + b
    check(
        rows(y), np.maximum(expected, 0) if relu else expected, abs(g) * (abs(x_hat) + 1) + abs(b)
    )

    if relu:  # Within rounding of 0 either side is right, so long as backward agrees with forward.
        delta = np.where(rows(y) > 0, delta, 0)
    beta_size, gamma_size = mean_of(abs(delta)), mean_of(abs(delta) * (abs(x_hat) + 1))
    check(rows_of(dbeta), n * mean_of(delta), n * beta_size)
    check(rows_of(dgamma), n * mean_of(delta * x_hat), n * gamma_size)
    expected = g * r * (delta - mean_of(delta) - x_hat * mean_of(delta * x_hat))
    check(rows(dx), expected, abs(g) * r * (abs(delta) + beta_size + (abs(x_hat) + 1) * gamma_size))


def rows_of(vector):
    return np.asarray(vector, np.longdouble).reshape(-1, 1)


def problem(rng, shape, dtype, axis=1):
    """x, gamma, beta and dy. Each feature has a mean and a deviation of its own."""
    features = shape[axis]
    x = np.moveaxis(rng.standard_normal(shape), axis, -1)
    x *= rng.uniform(0.1, 10, features)
    x += rng.normal(0, 10, features)
    arrays = np.moveaxis(x, -1, axis), *rng.normal(size=(2, features)), rng.standard_normal(shape)
    return [array.astype(dtype) for array in arrays]
