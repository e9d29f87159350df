import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import fastdl
from fastdl import reference
from tests import awkward
from tests.checks import assert_same_bits, peak_allocation


def noise(rng, shape, dtype="u1"):
    return rng.integers(0, 250, shape).astype(dtype)


@given(
    shape=awkward.shapes(min_dims=1, min_side=1),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8", "c16", "S3", "U5", "M8[s]", "u1,f8"]),
    layout=awkward.readable,
    out_layout=awkward.writable,
    index_layout=awkward.readable,
    index_dtype=st.sampled_from(["i8", "i4"]),
    index_shape=st.sampled_from([(), (0,), (1,), (15,), (70,), (2, 3)]),
    axis=st.integers(0, 3),
    rng=awkward.generators,
)
def test_equals_the_reference(
    shape,
    dtype,
    layout,
    out_layout,
    index_layout,
    index_dtype,
    index_shape,
    axis,
    rng,
    isa,
    threads,
):
    X, axis = layout(noise(rng, shape, dtype)), axis % len(shape)
    indices = np.asarray(rng.integers(-shape[axis], shape[axis], index_shape), index_dtype)
    expected = np.asarray(reference.take(X, indices, axis=axis), X.dtype)
    assert_same_bits(fastdl.take(X, index_layout(indices), axis=axis), expected)
    out = out_layout(np.zeros_like(expected))
    assert fastdl.take(X, indices, axis=axis - X.ndim, out=out) is out
    assert_same_bits(out, expected)


def test_every_row_width(isa, rng):
    guarded = awkward.WRITABLE["guarded"]
    for width in [*range(300), 4095, 20_000]:
        X, indices = guarded(noise(rng, (9, width))), guarded(np.array([8, 0, 3, 3, 8]))
        out = guarded(np.zeros((5, width), np.uint8))
        assert_same_bits(fastdl.take(X, indices, out=out), X[indices])


@pytest.mark.parametrize(
    ("shape", "axis", "count"),
    [((3, 1_500_001), 0, 13), ((50, 3137), 0, 6000), ((300, 5000), 1, 900), ((999,), 0, 10**6)],
)
def test_large_gathers(shape, axis, count, isa, threads, rng):
    X, indices = noise(rng, shape), rng.integers(0, shape[axis], count)
    assert np.array_equal(fastdl.take(X, indices, axis=axis), X.take(indices, axis))


@pytest.mark.parametrize("layout", [*awkward.READABLE, "memory_map"])
def test_a_few_rows_cost_about_their_size(layout, tmp_path, rng):
    values = noise(rng, (4000, 250), np.float32)
    if layout == "memory_map":
        np.save(tmp_path / "X.npy", values)
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
    else:
        X = awkward.READABLE[layout](values)
    indices = rng.integers(0, 4000, 8)
    assert peak_allocation(lambda: fastdl.take(X, indices)) < 2 * values[:8].nbytes
    assert np.array_equal(fastdl.take(X, indices), values[indices])


def test_the_result_keeps_the_memory_order():
    assert fastdl.take(np.ones((4, 5), order="F"), [0, 1, 2], axis=1).flags.f_contiguous
    assert fastdl.take(np.broadcast_to(np.ones(5), (4, 5)), [0, 1]).flags.c_contiguous


@pytest.mark.parametrize("dtype", [object, [("a", object), ("b", int)]])
def test_references_are_counted(dtype):
    item, X, out = object(), np.zeros(3, dtype), np.zeros(4, dtype)
    (X["a"] if X.dtype.names else X)[1] = item
    before = sys.getrefcount(item)
    rows = fastdl.take(X, [1, 1, 0])
    fastdl.take(X, [1, 1, 1, 2], out=out)
    assert sys.getrefcount(item) == before + 5
    del rows, out
    assert sys.getrefcount(item) == before


@pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with NumPy 2")
def test_variable_width_strings():
    X = np.array(["short", "long" * 50], np.dtypes.StringDType())
    rows = fastdl.take(X, [1, 0, 1])
    del X
    assert rows.tolist() == ["long" * 50, "short", "long" * 50]


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sparse_matrices(kind, axis):
    X = np.triu(np.arange(20.0).reshape(4, 5))
    assert_same_bits(fastdl.take(kind(X), [3, -4], axis=axis).toarray(), X.take([3, -4], axis))


@pytest.mark.parametrize(
    "indices", [[0, 3], [0, -4], [0, -(2**63)], np.uint64([0, 2**64 - 1]), np.int8([0, 9])]
)
def test_a_bad_index_writes_nothing(indices, isa):
    out = np.zeros(2)
    with pytest.raises(IndexError, match=f"index {indices[1]} is out of range for 3 rows"):
        fastdl.take(np.ones(3), indices, out=out)
    assert not out.any()


def test_bad_arguments_are_named():
    X, indices = np.arange(4), np.array([1, 0])
    for arguments, error, message in [
        ({"indices": [True, False]}, TypeError, "flatnonzero"),
        ({"indices": [0.0]}, TypeError, "integers"),
        ({"X": X[:0]}, IndexError, "0 rows"),
        ({"X": np.ma.ones(2)}, TypeError, "masked"),
        ({"X": 5}, TypeError, "rows"),
        ({"axis": 1}, ValueError, "axis 1"),
        ({"out": np.zeros(2)}, TypeError, "out is float64"),
        ({"out": np.zeros(3, int)}, ValueError, "out has shape"),
        ({"out": X[2:]}, ValueError, "shares memory with X"),
        ({"out": indices}, ValueError, "shares memory with indices"),
    ]:
        with pytest.raises(error, match=message):
            fastdl.take(**{"X": X, "indices": indices} | arguments)


def test_shuffle_keeps_arrays_in_unison():
    labels = np.arange(50)
    frame = pd.DataFrame({"text": labels.astype(str), "number": labels})
    columns, rows, shuffled = fastdl.shuffle(
        [labels, -labels], frame, labels, seed=5, axis=(1, 0, 0)
    )
    assert_same_bits(shuffled, fastdl.permutation(50, 5))
    assert_same_bits(fastdl.shuffle(labels, seed=5), shuffled)
    assert_same_bits(columns[1], -shuffled)
    assert rows.tolist() == [[str(label), label] for label in shuffled]
    assert (labels == np.arange(50)).all()
