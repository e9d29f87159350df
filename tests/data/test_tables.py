"""Tables and lists keep their values on the way through `shuffle`, `take` and `Batches`."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest

import fastdl
from tests.checks import assert_same_bits

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

IDS = [10**17 + 1, 10**17 + 3, -(10**17) - 5]
HUGE = [2**64 - 1, 2**63 + 1, 7]
FLOATS = [0.5, 1.5, 2.5]
DAYS = [datetime.date(2020, 1, day) for day in (1, 2, 3)]
ORDER = fastdl.permutation(3, seed=1)

every_function = pytest.mark.parametrize(
    "rows_of",
    [
        lambda data: fastdl.shuffle(data, seed=1),
        lambda data: fastdl.take(data, ORDER),
        lambda data: next(iter(fastdl.Batches(data, batch_size=3, seed=1))),
    ],
    ids=["shuffle", "take", "Batches"],
)
every_library = pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])


def shuffled(values):
    return [values[index] for index in ORDER]


@every_function
@every_library
@pytest.mark.parametrize(
    "other",
    [FLOATS, np.float32(FLOATS), np.uint64(HUGE), ["007", "1e5", "x\0"], [True, False, True]],
    ids=["float64", "float32", "uint64", "text", "bool"],
)
def test_ids_beside_another_column(rows_of, table, other):
    rows = rows_of(table({"id": IDS, "other": other}))
    expected = other.tolist() if isinstance(other, np.ndarray) else other
    assert type(rows) is np.ndarray
    assert rows.T.tolist() == [shuffled(IDS), shuffled(expected)]


@every_library
def test_one_rounded_id_in_a_long_table(table):
    ids = np.arange(50_000)
    ids[-1] = 2**53 + 1
    assert fastdl.take(table({"id": ids, "x": ids / 2}), [-1])[0, 0] == 2**53 + 1


@every_library
@pytest.mark.parametrize("ids", [[1, 2, 3], [2**60, 2**53, 3]], ids=["small", "exact as floats"])
def test_numbers_that_fit_one_dtype_get_it(table, ids):
    columns = {"id": ids, "x": [1e300, np.inf, np.nan]}
    assert_same_bits(fastdl.take(table(columns), [0, 1, 2]), np.array(list(columns.values())).T)


@every_library
def test_dates_stay_dates(table):
    times = np.array(["2020-01-01T00:00:00.000000001"] * 3, "M8[ns]")
    for other in (FLOATS, ["a", "b", "c"]):
        time, value = fastdl.take(table({"time": times, "other": other}), [1])[0]
        assert (pd.Timestamp(time), value) == (pd.Timestamp(times[1]), other[1])
        assert not isinstance(time, int | float)


@pytest.mark.parametrize("table", [pl.DataFrame, pa.table])
def test_decimals_and_days_beside_floats(table):
    prices = [decimal.Decimal("0.10")] * 3
    assert fastdl.take(table({"price": prices, "x": FLOATS}), [0]).tolist() == [[prices[0], 0.5]]
    assert fastdl.take(table({"day": DAYS, "x": FLOATS}), [0])[0, 0] == DAYS[0]


WITH_A_GAP = [IDS[0], None, IDS[2]]
GAPPED_COLUMNS = {
    "nullable": pd.Series(WITH_A_GAP, dtype="Int64"),
    "arrow-backed": pd.Series(WITH_A_GAP, dtype="int64[pyarrow]"),
    "categorical": pd.Series(pd.Categorical.from_codes([0, -1, 2], IDS)),
    "polars": pl.Series(WITH_A_GAP),
    "arrow": pa.array(WITH_A_GAP),
    "chunked": pa.chunked_array([WITH_A_GAP[:1], WITH_A_GAP[1:]]),
    "dictionary": pa.array(WITH_A_GAP).dictionary_encode(),
}


@pytest.mark.parametrize("kind", GAPPED_COLUMNS)
@pytest.mark.parametrize("beside", [None, {}, {"x": FLOATS}, {"x": ["a", "b", "c"]}])
def test_ids_with_a_missing_value(kind, beside):
    data = column = GAPPED_COLUMNS[kind]
    if beside is not None:
        table = {pd.Series: pd.DataFrame, pl.Series: pl.DataFrame}.get(type(column), pa.table)
        data = table({"id": column} | beside)
    first, gap, last = fastdl.take(data, [0, 1, 2]).reshape(3, -1)[:, 0].tolist()
    assert (first, last) == (IDS[0], IDS[2])
    assert pd.isna(gap)


def test_small_integers_with_a_missing_value_become_floats():
    column = pd.Series([1, None], dtype="Int64")
    assert_same_bits(fastdl.take(column, [0, 1]), np.asarray(column))


def test_polars_columns_that_numpy_has_no_dtype_for():
    wide = pl.DataFrame({"id": pl.Series([2**70 + 1], dtype=pl.Int128), "x": [0.5]})
    assert fastdl.take(wide, [0]).tolist() == [[2**70 + 1, 0.5]]
    pairs = pl.DataFrame({"pair": pl.Series([[1, 2]], dtype=pl.Array(pl.Int32, 2))})
    assert fastdl.take(pairs, [0])[0, 0].tolist() == [1, 2]


def test_a_polars_struct():
    column = pl.DataFrame({"id": IDS, "x": FLOATS}).to_struct()
    assert fastdl.take(column, [0]).tolist() == [[IDS[0], 0.5]]


@every_function
@pytest.mark.parametrize(
    "items",
    [
        [IDS[0], 0.5, 1],
        [2**63 + 1, -1, 0],
        [1, "1", 1.5],
        [True, "True", "x"],
        ["a", b"a", "b"],
        ["a\0", "a", ""],
        [b"a\0", b"a", b""],
        [np.int64(IDS[0]), np.uint64(HUGE[0]), np.float32(1)],
        [[IDS[0], 0.5], [1, 2], [3, 4]],
        [(1, "a"), (2, "b"), (3, "c")],
        [np.array(IDS), np.array(FLOATS), np.array(IDS)],
        range(2**63 - 1, 2**63 + 2),
    ],
    ids=lambda items: repr(items)[:30],
)
def test_mixed_lists(rows_of, items):
    expected = [np.array(item, object).tolist() for item in shuffled(items)]
    rows = [np.array(row, object).tolist() for row in rows_of(items)]
    assert repr(rows) == repr(expected)


@pytest.mark.parametrize(
    "items", [[1, 2.5], ["a", "bc"], [[1, 2], [3, 4]], [np.ones(2, "f4")] * 2, [np.float32(1), 2j]]
)
def test_ordinary_lists_give_ordinary_arrays(items):
    assert_same_bits(fastdl.take(items, [0, 1]), np.asarray(items))
