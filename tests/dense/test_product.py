"""The matrix product, against float64 or wider."""

import numpy as np
import pytest

import fastdl
from fastdl._core import runtime
from fastdl.dense._product import multiply
from fastdl.reference import dense as reference
from tests import awkward

LAYOUTS = ["CCC", "CFC", "FCC", "FFC", "CCF"]
FUSED_ISAS = [isa for isa in runtime.supported_isas() if isa != "sse2"]


def random_sizes(rng, count, most_work):
    """Sides from 1 to 4,096, uniform in their logarithms."""
    sizes = np.rint(4096 ** rng.random((20 * count, 3))).astype(int)
    return sizes[sizes.prod(axis=1) <= most_work][:count].tolist()


def operands(rng, sizes, layout, dtype):
    """a, b and out, each of which ends at a guard page."""
    guarded = awkward.WRITABLE["guarded"]
    shapes = sizes[:2], sizes[1:], sizes[::2]
    values = [awkward.normal(rng, shape, dtype) for shape in shapes]
    return [
        guarded(each.T).T if order == "F" else guarded(each)
        for each, order in zip(values, layout, strict=True)
    ]


def precisions_for(dtype):
    return [None, "bfloat16"] if dtype == np.float32 else [None]


def product(a, b, out, precision=None):
    out[...] = np.nan
    multiply(a, b, out, precision)
    return out.copy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_error_is_within_the_usual_bound(layout, isa, dtype, rng):
    wider = np.float64 if dtype == np.float32 else np.longdouble
    for sizes in random_sizes(rng, 30, most_work=2e7 if dtype == np.float32 else 1e6):
        a, b, out = operands(rng, sizes, layout, dtype)
        error = abs(product(a, b, out) - a.astype(wider) @ b.astype(wider))
        assert (error <= sizes[1] * np.finfo(dtype).eps / 2 * 1.01 * (abs(a) @ abs(b))).all(), sizes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_length_of_a_tail_is_exact(layout, isa, dtype, rng):
    small = [[rows, 19, columns] for rows in range(1, 15) for columns in range(1, 70, 3)]
    depths = [[rows, depth, 5] for rows in (3, 40) for depth in range(70)]
    blocked = [[50, 1100, 1100], [1100, 600, 9], [3, 4200, 30], [30, 4200, 3], [2100, 40, 2]]
    for sizes in small + depths + blocked:
        a, b, out = operands(rng, sizes, layout, dtype)
        a[...], b[...] = np.rint(a), np.rint(b)
        expected = a @ b
        for precision in precisions_for(dtype):
            assert (product(a, b, out, precision) == expected).all(), sizes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bfloat16_rounds_the_factors_and_not_the_sums(layout, isa, rng):
    for sizes in random_sizes(rng, 30, most_work=5e6):
        a, b, out = operands(rng, sizes, layout, np.float32)
        error = abs(product(a, b, out, "bfloat16") - reference.multiply(a, b, "bfloat16"))
        assert (error <= sizes[1] * np.finfo(np.float32).eps * (abs(a) @ abs(b))).all(), sizes


def test_the_reference_rounds_to_bfloat16_as_ml_dtypes_does(rng):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    ties = 1 + np.arange(1, 9, 2, dtype=np.float32) / 256
    values = np.concatenate([awkward.normal(rng, 1000), ties])
    assert (reference.round_to_bfloat16(values) == values.astype(bfloat16).astype(float)).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bits_depend_on_neither_threads_nor_vector_width(layout, dtype, rng):
    for sizes in random_sizes(rng, 20, most_work=2e7):
        a, b, out = operands(rng, sizes, layout, dtype)
        results = set()
        for isa in FUSED_ISAS or ["sse2"]:
            runtime.set_isa(isa)
            for threads in (1, 2, 3, 16):
                fastdl.set_num_threads(threads)
                results.add(product(a, b, out).tobytes())
        assert len(results) == 1, sizes


def test_nan_and_infinity_spoil_only_their_own_outputs(isa, dtype, rng):
    for precision in precisions_for(dtype):
        a, b, out = operands(rng, [20, 33, 21], "CFC", dtype)
        a[19, 32], b[0, 20] = np.nan, np.inf
        spoiled = ~np.isfinite(product(a, b, out, precision))
        assert spoiled[19].all()
        assert spoiled[:, 20].all()
        assert not spoiled[:19, :20].any()
