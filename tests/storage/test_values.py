"""Whatever `save` accepts, `load` returns equal, from the lowest format that holds it."""

import collections
import enum
import json
import sys

import ml_dtypes
import numpy as np
import pytest

import fastdl
from tests.checks import assert_same_bits, run_python


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def round_trip(value, path):
    """The loaded value, and the format of its file."""
    fastdl.save(path, value)
    with np.load(path) as archive:
        return fastdl.load(path), json.loads(archive["fastdl"].tobytes())["format"]


ML_TYPES = [
    each for each in vars(ml_dtypes).values() if isinstance(each, type) and np.generic in each.mro()
]
PAIR = [("a", "u1"), ("b", "f8")]
FORMAT_1_DTYPES = [
    *("?", ">f4", "M8[ns]", "m8[3D]", "S3", "U2", "V5"),
    PAIR,
    [("日本", "f4"), ("é", "i2")],
    [("outer", PAIR, (2,))],
    [(("a title", "a"), "f4")],
    [(f"feature_{k}", "u1") for k in range(4000)],
    {"names": ["a"], "formats": ["u1"], "offsets": [3], "itemsize": 9},
]
FORMAT_2_DTYPES = [
    *ML_TYPES,
    np.dtype(ml_dtypes.bfloat16).newbyteorder(),
    [("w", ml_dtypes.bfloat16, (2,)), ("k", "i4")],
    np.dtype(PAIR, align=True),
    [(name, "f4") for name in np.array(["a", "b"])],
    np.dtype("f4", metadata={"unit": "m"}),
    [("x", np.dtype("f4", metadata={"unit": "m"}))],
    {"names": ["late", "early"], "formats": ["u1", "u1"], "offsets": [1, 0]},
    {"names": ["whole", "half"], "formats": ["u4", "u2"], "offsets": [0, 0]},
]


@pytest.mark.parametrize(
    ("dtype", "format"),
    [(np.dtype(each), 1) for each in FORMAT_1_DTYPES]
    + [(np.dtype(each), 2) for each in FORMAT_2_DTYPES],
    ids=lambda value: str(value)[:30],
)
def test_dtypes(dtype, format, path):
    array = np.frombuffer(bytes([1, 0, 0, 0]) * 3 * dtype.itemsize, dtype).reshape(3, 4)
    saved = [array, array.T, array[::2, 1:], array[:0], array[0, 0, ...], array[0, 0]]
    loaded, written = round_trip(saved, path)
    assert written == format
    for actual, expected in zip(loaded, saved, strict=True):
        assert (type(actual), actual.shape) == (type(expected), expected.shape)
        assert repr(actual.dtype) == repr(expected.dtype)
        assert actual.dtype.metadata == expected.dtype.metadata
        assert actual.tobytes() == expected.tobytes() or (
            dtype.names and (actual == expected).all()
        )
    assert loaded[1].flags.f_contiguous


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_long_doubles(dtype, path):
    thirds = np.ones(2, dtype) / 3
    assert_same_bits(round_trip([thirds, thirds[0]], path), ([thirds, thirds[0]], 1))


@pytest.mark.skipif(np.__version__ < "2", reason="StringDType came with NumPy 2")
@pytest.mark.parametrize(
    "options", [{}, {"coerce": False}, {"na_object": None}, {"na_object": np.nan}]
)
def test_variable_width_strings(options, path):
    items = [["007", "x\0"], ["日本" * 50, options.get("na_object", "")]]
    array = np.array(items, np.dtypes.StringDType(**options)).T
    loaded, _ = round_trip(array, path)
    assert (loaded.dtype, repr(loaded.tolist())) == (array.dtype, repr(array.tolist()))


@pytest.mark.parametrize(
    "value",
    [
        np.str_("a\0"),
        np.bytes_(b"\xff\0"),
        chr(0xD83D) + chr(0xDE00),
        {chr(0xD83D) + chr(0xDE00): 1},
        np.eye(2).view(np.matrix),
        np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_that_need_format_2(value, path):
    loaded, written = round_trip(value, path)
    assert (type(loaded), written) == (type(value), 2)
    assert_same_bits(loaded, value)


class Size(enum.IntEnum):
    LARGE = 3


class Color(str, enum.Enum):
    RED = "red"


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Point(1, 2), (1, 2)),
        ([Size.LARGE, Color.RED], [3, "red"]),
        ({Size.LARGE: 0, Color.RED: 1}, {3: 0, "red": 1}),
        (collections.OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
        (collections.Counter("aa"), {"a": 2}),
        ({np.True_: 0, np.int8(2): 1, np.str_("a\0"): 2}, {True: 0, 2: 1, "a\0": 2}),
        ({True: np.ones(1), "True": np.zeros(1)},) * 2,
    ],
    ids=lambda value: type(value).__name__,
)
def test_subclasses_come_back_as_equal_plain_values(value, expected, path):
    loaded, written = round_trip(value, path)
    assert (repr(loaded), written) == (repr(expected), 1)


def test_a_key_too_long_to_print(path):
    assert_same_bits(round_trip({7**9000: np.ones(1)}, path)[0], {7**9000: np.ones(1)})


def with_unit(base, *arguments):
    value = type("Length", (base,), {})(*arguments)
    value.unit = "m"
    return value


class Slotted(float):
    __slots__ = ("unit",)

    def __init__(self, _):
        self.unit = "m"


class Unequal(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return self is other


@pytest.mark.parametrize(
    "value",
    [
        with_unit(np.ndarray, 2),
        with_unit(float, 1.5),
        with_unit(np.float64, 1.5),
        with_unit(list),
        with_unit(dict),
        Slotted(1.5),
        Unequal("a"),
        {np.datetime64(1, "ns"): 0},
        np.zeros(1, [((object(), "titled"), "i4")]),
        np.zeros(1, np.dtype("f4", metadata={"type": str})),
        np.zeros(1, (np.int32, [("low", "i2"), ("high", "i2")])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_come_back_changed_is_refused(value, path):
    fastdl.save(path, "good")
    with pytest.raises(TypeError, match=r"state\['bad'\]"):
        fastdl.save(path, {"bad": value})
    assert fastdl.load(path) == "good"


@pytest.mark.parametrize("wrap", [lambda x: {"k": x}, lambda x: (x,), lambda x: [x]])
def test_the_deepest_nesting_that_is_saved_also_loads(wrap, path):
    value = 1
    for _ in range(200):
        value = wrap(value)
    assert round_trip(value, path)[0] == value
    with pytest.raises(ValueError, match="nests over"):
        fastdl.save(path, wrap(value))


def test_ml_dtypes_is_imported_only_for_a_file_that_needs_it(tmp_path, monkeypatch):
    fastdl.save(tmp_path / "plain", np.ones(1))
    fastdl.save(tmp_path / "half", np.ones(1, ml_dtypes.bfloat16))
    code = f"""
        import sys, fastdl
        for name in ("plain", "half"):
            print(fastdl.load({str(tmp_path)!r} + "/" + name).dtype, "ml_dtypes" in sys.modules)
    """
    assert run_python(code).stdout.split() == ["float64", "False", "bfloat16", "True"]
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ImportError, match="bfloat16 values needs the ml_dtypes"):
        fastdl.load(tmp_path / "half")
