"""Activations, dropout, losses and products against their references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastdl.data._permute import first_state
from fastdl.dense import _activations as dense
from fastdl.dense._product import multiply
from fastdl.dense.loss import LOSSES
from fastdl.dense.network import ACTIVATIONS
from fastdl.reference import dense as reference
from tests import awkward

SHAPES = [(3, width) for width in range(1, 36)] + [(70, 1100), (5000, 10)]
guarded = awkward.WRITABLE["guarded"]


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind, dropout, isa, dtype, rng):
    unit = 4 * np.finfo(dtype).eps
    for shape in SHAPES:
        z, dh = 3 * awkward.normal(rng, (2, *shape), dtype)
        bias, key = awkward.normal(rng, shape[1], dtype), int(rng.integers(2**63)) * 2
        h, dz, dbias = guarded(z), guarded(dh), guarded(bias)
        dense.activate(h, guarded(bias), kind, dropout, key)
        reference.activate(z, bias, kind, dropout, key)
        assert_allclose(h, z, rtol=unit, atol=0)
        sizes = abs(dh) / (1 - dropout)
        dense.activate_backward(dz, h, dbias, kind, dropout, key)
        reference.activate_backward(dh, h, bias, kind, dropout, key)
        assert (abs(dz - dh) <= unit * sizes).all()
        assert (abs(dbias - bias) <= unit * sizes.sum(0)).all()


@pytest.mark.parametrize("kind", ["tanh", "sigmoid"])
def test_saturating_functions_over_the_whole_range(kind, isa, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 80, 3000), [np.inf]])
    z = np.stack([sizes, -sizes, np.nan * sizes]).astype(dtype)
    h, exact = z.copy(), z.astype(np.longdouble)
    dense.activate(h, None, kind)
    with np.errstate(over="ignore"):
        exact = np.tanh(exact) if kind == "tanh" else 1 / (1 + np.exp(-exact))
    assert_allclose(h, exact, rtol=3 * np.finfo(dtype).eps, atol=4 * np.finfo(dtype).tiny)


def test_dropout_masks_are_fair_and_unrelated():
    keys = [first_state(0, step) for step in range(6)]
    masks = [reference.dropout_factors((400, 500), 0.25, key) > 0 for key in keys]
    for mask in masks:
        assert mask.mean() == pytest.approx(0.75, abs=0.004)
        others = [np.roll(mask, 1, 0), np.roll(mask, 1, 1), *(m for m in masks if m is not mask)]
        assert all(abs(np.corrcoef(mask.ravel(), m.ravel())[0, 1]) < 0.01 for m in others)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", LOSSES)
def test_losses(kind, weighted, isa, dtype, rng):
    unit = 8 * float(np.finfo(dtype).eps)
    for rows, width in SHAPES:
        z = 2 * awkward.normal(rng, (rows, width), dtype)
        labels, values = rng.integers(0, width, rows), rng.integers(0, 2, z.shape).astype(dtype)
        weights = rng.random(rows).astype(dtype) if weighted else None
        arguments = labels if kind == "cross_entropy" else values, weights, kind, 1 / rows
        gradient = guarded(z)
        loss = dense.loss_and_gradient(gradient, *arguments)
        assert loss == pytest.approx(reference.loss_and_gradient(z, *arguments), rel=unit, abs=unit)
        assert_allclose(gradient, z, rtol=unit, atol=unit / rows)


@pytest.mark.parametrize("kind", ["squared_error", "poisson"])
def test_losses_of_standardized_targets(kind, isa, dtype, rng):
    unit = 8 * float(np.finfo(dtype).eps)
    for rows, width in SHAPES:
        z, targets = awkward.normal(rng, (rows, width), dtype), rng.random((rows, width), dtype)
        gains = guarded(rng.uniform(0.5, 1, width).astype(dtype)) if kind == "poisson" else None
        arguments = targets, None, kind, 1 / rows, gains, guarded(rng.uniform(1, 1000, width))
        gradient = guarded(z)
        loss = dense.loss_and_gradient(gradient, *arguments)
        assert loss == pytest.approx(reference.loss_and_gradient(z, *arguments), rel=unit)
        assert_allclose(gradient, z, rtol=unit, atol=unit / rows)


def test_large_outputs_do_not_overflow(isa, dtype):
    z = np.array([[1000, -1000, 0]], dtype)
    assert dense.loss_and_gradient(z.copy(), np.array([1]), None, "cross_entropy", 1) == 2000
    wrong = np.array([[0, 1, 0]], dtype)
    loss = dense.loss_and_gradient(z.copy(), wrong, None, "binary_cross_entropy", 1)
    assert loss == pytest.approx(2000 + np.log(2))
    dense.softmax(z)
    assert z.tolist() == [[1, 0, 0]]


def test_softmax(isa, dtype, rng):
    z = awkward.normal(rng, (9, 37), dtype)
    expected = z.copy()
    dense.softmax(z)
    reference.softmax(expected)
    assert_allclose(z, expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("orders", ["CCC", "FCC", "CFC", "CCF", "FCF", "CFF"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 5, 1), (40, 0, 40), (300, 200, 70), (70, 200, 301), (5000, 900, 1), (61, 1100, 67)],
)
def test_products_in_strips_and_blocks(sizes, orders, threads, dtype, rng):
    shapes = sizes[:2], sizes[1:], sizes[::2]
    a, b, out = (
        rng.integers(-3, 4, s).astype(dtype, order=o) for s, o in zip(shapes, orders, strict=True)
    )
    for in_blocks, by_rows in [(False, False), (True, False), (True, True)]:
        out[...] = np.nan
        multiply(a, b, out, threads, in_blocks, by_rows)
        assert (out == a @ b).all()
