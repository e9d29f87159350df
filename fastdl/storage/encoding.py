"""Turns a state into JSON values and named arrays, and back.

Lists, strings, None, booleans and ordinary numbers stand for themselves. Anything else becomes a
JSON object with one key, its tag, which says what it stands for.
"""

import enum
import re
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any, TypeAlias

import numpy as np

from fastdl._core.arrays import any_array
from fastdl._core.types import Array
from fastdl.storage import dtypes

NEWEST_FORMAT = 2
_MAX_DEPTH = 200
_ARRAY_SUBCLASSES: dict[str, type[Any]] = {"matrix": np.matrix, "recarray": np.recarray}
# Each of Python's own types, and how to make one from an instance of a subclass.
_TO_BASE_TYPE: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    complex: lambda number: complex(number.real, number.imag),
    list: list,
    tuple: tuple,
    dict: lambda mapping: dict(mapping.items()),
}
# JSON would join a high and a low surrogate into one character.
_INSIDE_SURROGATE_PAIR = "(?<=[\ud800-\udbff])(?=[\udc00-\udfff])"

# The keys and indices that lead from the state to a value.
Path: TypeAlias = tuple[str | int, ...]


class Encoder:
    """Encodes one state, and collects what the file needs besides the JSON.

    Attributes:
        entries: The arrays to store, by their names in the archive.
        format: The lowest format that holds everything encoded so far.
        has_longdouble: Whether some array holds `np.longdouble` or `np.clongdouble` values.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Array] = {}
        self.format = 1
        self.has_longdouble = False

    def encode(self, value: Any, path: Path = ()) -> Any:
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"state nests over {_MAX_DEPTH} deep; does a container hold itself?")
        if value is None or type(value) is bool:
            return value
        if type(value) not in _TO_BASE_TYPE:
            if isinstance(value, np.ndarray):
                return self._encode_array(value, path)
            if isinstance(value, np.generic):
                return self._encode_numpy_scalar(value, path)
            value = _as_base_type(value, path)
        if isinstance(value, str):
            return value if value.isascii() else self._encode_text(value)
        if isinstance(value, float):
            return value
        if isinstance(value, int):  # Python refuses to convert very long numbers in base 10.
            return value if value.bit_length() <= 64 else {"int": hex(value)}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, dict):
            pairs = []
            for given_key, item in value.items():
                key = _plain_key(given_key, path)
                pairs.append([self.encode(key, path), self.encode(item, (*path, key))])
            return {"dict": pairs}
        items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}

    def _in_format_2(self, tag: str, content: Any) -> dict[str, Any]:
        self.format = 2
        return {tag: content}

    def _encode_text(self, text: str) -> Any:
        pieces = re.split(_INSIDE_SURROGATE_PAIR, text)
        return text if len(pieces) == 1 else self._in_format_2("joined", pieces)

    def _encode_numpy_scalar(self, scalar: Any, path: Path) -> Any:
        _refuse_own_attributes(scalar, path)
        # An array of fixed-width strings would drop these trailing NULs.
        if isinstance(scalar, np.str_) and scalar.endswith("\0"):
            return self._in_format_2("numpy_str", self.encode("".join(scalar), path))
        if isinstance(scalar, np.bytes_) and scalar.endswith(b"\0"):
            return self._in_format_2("numpy_bytes", scalar.hex())
        node = self._encode_elements(np.asarray(scalar), path)
        return {"scalar": node["array"]} if "array" in node else self._in_format_2("item", node)

    def _encode_array(self, array: Array, path: Path) -> Any:
        if type(array) in (np.ndarray, np.memmap):
            return self._encode_elements(np.asarray(array), path)
        plain = any_array(array, _describe(path))
        for tag, subclass in _ARRAY_SUBCLASSES.items():
            if type(array) is subclass:
                return self._in_format_2(tag, self._encode_elements(plain, path))
        raise TypeError(
            f"{_describe(path)} is a {type(array).__name__}, which would come back as a plain "
            "array; store np.asarray of it, and anything else that it holds beside that"
        )

    def _encode_elements(self, array: Array, path: Path) -> dict[str, Any]:
        dtype = array.dtype
        if dtype.kind == "T":
            return self._in_format_2("strings", self.encode(_describe_strings(array), path))
        if dtype.hasobject:
            raise TypeError(
                f"{_describe(path)} is an array of objects; store its .tolist() instead"
            )
        for part in dtypes.parts_of(dtype):
            self.has_longdouble |= part.type in (np.longdouble, np.clongdouble)
        name = _entry_name(path, self.entries)
        if dtypes.fits_npy_header(dtype):
            self.entries[name] = array
            return {"array": name}
        try:
            description = dtypes.describe(dtype)
        except TypeError as error:
            raise TypeError(f"{_describe(path)}: {error}") from None
        self.entries[name] = array.view(f"V{dtype.itemsize}")
        return self._in_format_2("raw", [name, self.encode(description, (*path, "dtype"))])


def decode(node: Any, read_entry: Callable[[str], Array]) -> Any:
    """Undoes `Encoder.encode`. It uses no more stack frames per level than encoding did."""
    match node:
        case list():
            return [decode(item, read_entry) for item in node]
        case {"tuple": list(items)}:
            return tuple([decode(item, read_entry) for item in items])
        case {"dict": list(pairs)}:
            return {decode(key, read_entry): decode(item, read_entry) for key, item in pairs}
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"array": str(name)}:
            return read_entry(name)
        case {"scalar": str(name)}:
            return read_entry(name)[()]
        case dict():
            return _decode_format_2(node, read_entry)
    return node


def _decode_format_2(node: dict[str, Any], read_entry: Callable[[str], Array]) -> Any:
    match list(node.items()):
        case [("joined", list(pieces))]:
            return "".join(pieces)
        case [("numpy_str", text)]:
            return np.str_(str.__str__(decode(text, read_entry)))
        case [("numpy_bytes", str(digits))]:
            return np.bytes_(bytes.fromhex(digits))
        case [("item", dict(array))]:
            return decode(array, read_entry)[()]
        case [("strings", dict(description))]:
            return _rebuild_strings(decode(description, read_entry))
        case [("raw", [str(name), description])]:
            raw, dtype = read_entry(name), dtypes.rebuild(decode(description, read_entry))
            if dtype.hasobject or dtype.itemsize != raw.itemsize:
                raise ValueError(f"{name} cannot hold the dtype that is given for it")
            return raw.view(dtype)
        case [(tag, dict(array))] if tag in _ARRAY_SUBCLASSES:
            return decode(array, read_entry).view(_ARRAY_SUBCLASSES[tag])
    raise ValueError(f"it describes a value as {list(node)}")


def _describe_strings(array: Array) -> dict[str, Any]:
    """An array of `StringDType` as plain data, with None for each missing string."""
    dtype = array.dtype
    options = {key: getattr(dtype, key) for key in ("coerce", "na_object") if hasattr(dtype, key)}
    items = [item if isinstance(item, str) else None for item in array.ravel().tolist()]
    return {"options": options, "shape": array.shape, "items": items}


def _rebuild_strings(description: dict[str, Any]) -> Array:
    options = description["options"]
    missing = options.get("na_object")
    if np.ndim(missing):
        raise ValueError("an array of strings has an array as its missing value")
    items = [missing if item is None else str.__str__(item) for item in description["items"]]
    return np.array(items, np.dtypes.StringDType(**options)).reshape(description["shape"])


def _as_base_type(value: Any, path: Path) -> Any:
    """A named tuple as a tuple, an IntEnum as an int, and so on, provided that they are equal."""
    kind = type(value).__name__
    for base, convert in _TO_BASE_TYPE.items():
        if isinstance(value, base):
            _refuse_own_attributes(value, path)
            plain = convert(value)
            if value == plain or (plain != plain and value != value):  # The second test is for NaN.
                return plain
            raise TypeError(
                f"{_describe(path)} is a {kind}, which does not equal the {base.__name__} that "
                f"would come back; store it as a {base.__name__}"
            )
    hint = "; store its .state_dict() instead" if hasattr(value, "state_dict") else ""
    raise TypeError(f"{_describe(path)} is a {kind}, which cannot be stored{hint}")


def _refuse_own_attributes(value: Any, path: Path) -> None:
    if isinstance(value, enum.Enum):  # A member's value identifies it.
        return
    names = list(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            slots = [name for name, slot in vars(cls).items() if type(slot) is MemberDescriptorType]
            names += [name for name in slots if hasattr(value, name)]
    # Some dicts mirror their items as attributes.
    lost = [name for name in names if not (isinstance(value, dict) and name in value)]
    if lost:
        raise TypeError(
            f"{_describe(path)} is a {type(value).__name__} whose attributes {lost} would be "
            "lost; store them in a dict beside its plain value"
        )


def _plain_key(key: Any, path: Path) -> Any:
    if type(key) in (str, int, bool):
        return key
    if isinstance(key, np.generic) and key.dtype.kind in "biu":
        return key.item()
    if isinstance(key, str | int):
        return _as_base_type(key, path)
    raise TypeError(f"{_describe(path)} has the key {key!r}; use strings or integers")


def _key_text(key: str | int, to_text: Callable[[Any], str]) -> str:
    return hex(key) if isinstance(key, int) and key.bit_length() > 1000 else to_text(key)


def _describe(path: Path) -> str:
    return "state" + "".join(f"[{_key_text(key, repr)}]" for key in path)


def _entry_name(path: Path, taken: dict[str, Array]) -> str:
    """The keys joined by slashes, for those who open the file with NumPy, or else a number."""
    parts = [_key_text(key, str) for key in path]
    name = "/".join(["state", *parts])
    is_plain = all(part.isidentifier() or part.isdecimal() for part in parts) and len(name) < 256
    return name if is_plain and name not in taken else f"array/{len(taken)}"
