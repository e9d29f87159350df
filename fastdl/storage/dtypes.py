"""Describes, as plain data, the dtypes that the header of a .npy file cannot express."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
# NumPy numbers the dtypes of other packages from here on, or else as -1.
_FIRST_USER_TYPE = 256


def parts_of(dtype: DType) -> Iterator[DType]:
    """The dtype itself, and the dtypes of its fields at any depth."""
    yield dtype
    if dtype.subdtype is not None:
        yield from parts_of(dtype.base)
    for name in dtype.names or ():
        yield from parts_of(dtype[name])


def _is_numpys_own(dtype: DType) -> bool:
    return 0 <= dtype.num < _FIRST_USER_TYPE


def fits_npy_header(dtype: DType) -> bool:
    """Whether NumPy reads the dtype back from a .npy file with nothing lost."""
    for part in parts_of(dtype):
        if part.metadata is not None or part.isalignedstruct or not _is_numpys_own(part):
            return False
        # The header is the `repr` of the fields, which NumPy can read back only for plain strings.
        titles = [field[2] for field in (part.fields or {}).values() if len(field) > 2]
        if any(type(label) is not str for label in [*(part.names or ()), *titles]):
            return False
    if dtype.names is None:
        return True
    try:
        header: Any = dtype.descr
        return bool(np.lib.format.descr_to_dtype(header) == dtype)
    except ValueError:  # The fields overlap, or are out of order.
        return False


def describe(dtype: DType) -> dict[str, Any]:
    """What `rebuild` needs. It raises TypeError for a dtype that it could not rebuild."""
    description: dict[str, Any]
    if dtype.subdtype is not None:
        description = {"base": describe(dtype.base), "shape": dtype.shape}
    elif dtype.names is not None and dtype.fields is not None and dtype.kind == "V":
        fields = [dtype.fields[name] for name in dtype.names]
        description = {
            "names": list(dtype.names),
            "formats": [describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    elif dtype.type.__module__ == "ml_dtypes":
        description = {"ml_dtypes": dtype.type.__name__, "byteorder": dtype.str[0]}
    elif _is_numpys_own(dtype) and dtype.names is None:
        description = {"numpy": dtype.str}
    else:
        raise TypeError(f"the dtype {dtype} cannot be stored; convert it with .astype")
    if dtype.metadata is not None:
        description["metadata"] = dict(dtype.metadata)
    return description


def rebuild(description: dict[str, Any]) -> DType:
    """Undoes `describe`."""
    dtype: DType
    layout: Any = {key: value for key, value in description.items() if key != "metadata"}
    match layout:
        case {"base": base, "shape": tuple(shape)}:
            dtype = np.dtype((rebuild(base), shape))
        case {"formats": list(formats)}:
            dtype = np.dtype(layout | {"formats": list(map(rebuild, formats))})
        case {"ml_dtypes": str(name), "byteorder": byteorder}:
            dtype = _ml_dtype(name)
            if dtype.str[0] != byteorder:
                dtype = dtype.newbyteorder()
        case {"numpy": str(code)}:
            dtype = np.dtype(code)
        case _:
            raise ValueError(f"it describes a dtype by {list(layout)}")
    if "metadata" in description:
        return np.dtype(dtype, metadata=description["metadata"])
    return dtype


def _ml_dtype(name: str) -> DType:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(f"reading {name} values needs the ml_dtypes package") from error
    scalar_type = vars(ml_dtypes).get(name)
    if not (isinstance(scalar_type, type) and issubclass(scalar_type, np.generic)):
        raise ImportError(f"the installed ml_dtypes has no dtype {name!r}; a newer one may have it")
    return np.dtype(scalar_type)
