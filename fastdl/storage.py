"""Stores states in one file that NumPy can read, without pickle.

Format 1 is an uncompressed `.npz`. Its entry "fastdl" holds the bytes of a JSON object, with the
number "format" and the "state". In the state, a JSON object has one key, which says what it
stands for: "dict" (a list of pairs), "tuple", "int" (in hexadecimal), "complex" (two floats), or
"array" or "scalar" (the name of another entry).
"""

from __future__ import annotations

import contextlib
import math
import os
import stat
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from fastdl._core.arrays import any_array

# json and zipfile are imported where they are used: they would slow the import of fastdl.
if TYPE_CHECKING:
    from zipfile import ZipFile

    from fastdl._core.types import Array

FORMAT = 1
_MANIFEST = "fastdl"
_MAX_DEPTH = 200


def save(path: str | os.PathLike[str], state: object) -> None:
    """Writes `state` to `path`, which holds either its old or its new content at every moment.

    A state is any nesting of dicts (with string or integer keys), lists and tuples, over arrays,
    strings, numbers and None. Anything else is refused before writing begins.

    >>> path = folder / "checkpoint.npz"
    >>> fastdl.save(path, {"W": np.ones(2), "epoch": 3})
    >>> fastdl.load(path)
    {'W': array([1., 1.]), 'epoch': 3}
    """
    import json
    import zipfile

    arrays: dict[str, Array] = {}
    manifest = json.dumps({"format": FORMAT, "state": _encode(state, (), arrays)})
    entries = {_MANIFEST: np.frombuffer(manifest.encode(), np.uint8), **arrays}
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote. It runs no code from the file.

    Raises:
        ValueError: The file is damaged, was not written by `save`, or needs a newer fastdl.
    """
    import json
    import zipfile

    with open(path, "rb") as file:
        try:
            archive = _Archive(zipfile.ZipFile(file), os.fstat(file.fileno()).st_size)
            manifest = json.loads(archive.read(_MANIFEST).tobytes())
            if manifest["format"] == FORMAT:
                return _decode(manifest["state"], archive)
        except MemoryError:
            raise
        except Exception as error:  # The parsers raise a dozen types, from EOFError to TokenError.
            raise ValueError(
                f"{os.fsdecode(path)} is damaged, or was not written by fastdl.save: {error}"
            ) from error
    raise ValueError(
        f"{os.fsdecode(path)} has format {manifest['format']!r}, but this fastdl reads format "
        f"{FORMAT}; a newer fastdl may read it"
    )


def _encode(value: object, keys: tuple[str | int, ...], arrays: dict[str, Array]) -> Any:
    if len(keys) > _MAX_DEPTH:
        raise ValueError(f"state nests over {_MAX_DEPTH} deep; does a container hold itself?")
    if isinstance(value, np.ndarray | np.generic):
        array = any_array(value, _place(keys))
        if array.dtype.hasobject:
            raise TypeError(f"{_place(keys)} is an array of objects; store its .tolist() instead")
        entry = _entry_name(keys, arrays)
        arrays[entry] = array
        return {"array" if isinstance(value, np.ndarray) else "scalar": entry}
    if value is None or isinstance(value, str | bool | float):
        return value
    if isinstance(value, int):  # Python refuses to convert very long numbers in base 10.
        return value if value.bit_length() <= 64 else {"int": hex(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*keys, k), arrays) for k, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        pairs = []
        for given, item in value.items():
            key = given.item() if isinstance(given, np.generic) else given
            if not isinstance(key, str | int):
                raise TypeError(f"{_place(keys)} has the key {key!r}; use strings or integers")
            pairs.append([_encode(key, keys, arrays), _encode(item, (*keys, key), arrays)])
        return {"dict": pairs}
    mend = "; store its .state_dict() instead" if hasattr(value, "state_dict") else ""
    raise TypeError(f"{_place(keys)} is a {type(value).__name__}, which cannot be stored{mend}")


def _place(keys: tuple[str | int, ...]) -> str:
    return "state" + "".join(f"[{key!r}]" for key in keys)


def _entry_name(keys: tuple[str | int, ...], taken: dict[str, Array]) -> str:
    """The keys joined by slashes, for those who open the file with NumPy; or else a number."""
    parts = [str(key) for key in keys]
    name = "/".join(["state", *parts])
    plain = all(part.isidentifier() or part.isdecimal() for part in parts) and len(name) < 256
    return name if plain and name not in taken else f"array/{len(taken)}"


def _decode(node: Any, archive: _Archive) -> Any:
    match node:
        case list():
            return [_decode(item, archive) for item in node]
        case {"tuple": list(items)}:
            return tuple(_decode(items, archive))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, archive))
        case {"int": str(digits)}:
            return int(digits, 16)
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"array": str(name)}:
            return archive.read(name)
        case {"scalar": str(name)}:
            return archive.read(name)[()]
        case dict():
            raise ValueError(f"it describes a value as {list(node)}")
    return node


class _Archive:
    """Reads entries, but never more bytes in all than the file holds."""

    def __init__(self, archive: ZipFile, size: int) -> None:
        self._archive, self._unread = archive, size

    def read(self, name: str) -> Array:
        info = self._archive.getinfo(f"{name}.npy")
        self._unread -= info.file_size
        if info.compress_type or self._unread < 0:
            raise ValueError(f"{name} is compressed, or declares more data than the file holds")
        with self._archive.open(info) as entry:
            npy = np.lib.format
            short = npy.read_magic(entry) == (1, 0)
            read_header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, _, dtype = read_header(entry, max_header_size=info.file_size)
            if math.prod(shape) * dtype.itemsize != info.file_size - entry.tell():
                raise ValueError(f"{name} declares another size than it holds")
            entry.seek(0)
            array: Array = npy.read_array(entry, allow_pickle=False, max_header_size=info.file_size)
            return array


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place once it is whole and on disk."""
    target = os.path.realpath(os.fsdecode(path))
    folder = os.path.dirname(target)
    mode = None
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(target).st_mode
    if mode is not None and not stat.S_ISREG(mode):
        raise ValueError(f"{os.fsdecode(path)} exists, and is not a regular file")
    temporary = os.path.join(folder, f".fastdl-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fsdecode(path)) from error
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)
    # The rename is durable only once the folder is on disk too. Some file systems cannot say.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
