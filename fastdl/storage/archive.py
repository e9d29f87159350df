"""The file itself: an uncompressed `.npz` with a JSON manifest, replaced in one step."""

from __future__ import annotations

import contextlib
import math
import os
import stat
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from fastdl.storage.encoding import NEWEST_FORMAT, Encoder, decode

# json and zipfile are imported where they are used: they would slow the import of fastdl.
if TYPE_CHECKING:
    from zipfile import ZipFile

    from fastdl._core.types import Array

_MANIFEST = "fastdl"
# Version 1.0 of the .npy format holds a header of 64 KiB, which includes the shape.
_SHORT_HEADER_BYTES = 60_000


def write_state(path: str | os.PathLike[str], state: object) -> None:
    import json
    import zipfile

    encoder = Encoder()
    encoded = encoder.encode(state)
    manifest = {"format": encoder.format, "state": encoded}
    if encoder.has_longdouble:
        manifest["longdouble_bits"] = _longdouble_bits()
    entries = {_MANIFEST: np.frombuffer(json.dumps(manifest).encode(), np.uint8), **encoder.entries}
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, _npy_version(array), allow_pickle=False)


def read_state(path: str | os.PathLike[str]) -> Any:
    import json
    import zipfile

    with open(path, "rb") as file:
        try:
            reader = _EntryReader(zipfile.ZipFile(file), os.fstat(file.fileno()).st_size)
            manifest = json.loads(reader.read(_MANIFEST).tobytes())
            obstacle = _why_unreadable_here(manifest)
            if obstacle is None:
                return decode(manifest["state"], reader.read)
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # The parsers raise a dozen types, from EOFError to TokenError.
            raise ValueError(
                f"{os.fsdecode(path)} is damaged, or was not written by fastdl.save: {error}"
            ) from error
    raise ValueError(f"{os.fsdecode(path)} {obstacle}")


def _why_unreadable_here(manifest: dict[str, Any]) -> str | None:
    if manifest["format"] not in range(1, NEWEST_FORMAT + 1):
        return (
            f"has format {manifest['format']!r}, but this fastdl reads formats up to "
            f"{NEWEST_FORMAT}; a newer fastdl may read it"
        )
    if manifest.get("longdouble_bits", _longdouble_bits()) != _longdouble_bits():
        return (
            "holds np.longdouble values from a kind of machine that represents them differently; "
            "convert them to float64 there"
        )
    return None


def _longdouble_bits() -> int:
    """x86-64 and Arm both call their long double "<f16", but differ in its fraction bits."""
    return int(np.finfo(np.longdouble).nmant)


def _npy_version(array: Array) -> tuple[int, int]:
    """The oldest version that holds the array's header. NumPy warns when it has to choose."""
    if array.dtype.names is None:
        return (1, 0)
    fields = repr(array.dtype.descr)
    if max(map(ord, fields)) > 255:
        return (3, 0)
    return (1, 0) if len(fields) < _SHORT_HEADER_BYTES else (2, 0)


class _EntryReader:
    """Reads arrays, but never more bytes in all than the file holds."""

    def __init__(self, archive: ZipFile, file_size: int) -> None:
        self._archive = archive
        self._bytes_left = file_size

    def read(self, name: str) -> Array:
        info = self._archive.getinfo(f"{name}.npy")
        self._bytes_left -= info.file_size
        if info.compress_type or self._bytes_left < 0:
            raise ValueError(f"{name} is compressed, or declares more data than the file holds")
        with self._archive.open(info) as entry:
            if _declared_bytes(entry, info.file_size) != info.file_size - entry.tell():
                raise ValueError(f"{name} declares another size than it holds")
            entry.seek(0)
            array: Array = np.lib.format.read_array(
                entry, allow_pickle=False, max_header_size=info.file_size
            )
            return array


def _declared_bytes(entry: IO[bytes], entry_size: int) -> int:
    """Reads a .npy header, and returns the size of the data that it announces."""
    npy = np.lib.format
    is_short = npy.read_magic(entry) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(entry, max_header_size=entry_size)
    except MemoryError:  # This is how Python's parser reports an expression that nests too deep.
        raise ValueError("an array's header cannot be parsed") from None
    return math.prod(shape) * dtype.itemsize


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yields a new file beside `path`, which replaces `path` once it is whole and on disk."""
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
    # The rename is durable only once the folder is on disk too. Some file systems refuse this.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
