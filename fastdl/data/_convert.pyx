"""Turns lists, tables and columns into arrays without changing any value.

NumPy looks for one dtype for all the values, and settles for one that rounds large integers, or
that turns 1 into "1". Where it would, the functions here give an array of objects instead. They
know pandas, Polars and Arrow by their methods, and import none of them.
"""

cimport numpy as cnp
from libc.math cimport fabs

from fastdl._core.arrays cimport any_array

import functools
import re
from collections import deque

import numpy as np

cnp.import_array()

cdef object EXACT_INTEGER_LIMIT = 2**53  # float64 holds every integer up to here.
cdef tuple SEQUENCES = (list, tuple, range, deque)

cdef enum:
    # Looking through this many values is quicker than asking a table for its column types.
    QUICK_SCAN_SIZE = 20000


cpdef ndarray lossless_array(object value, str name):
    """`np.asarray(value)` if that keeps every value, and otherwise an array of objects."""
    if cnp.PyArray_Check(value):
        return any_array(value, name)
    if isinstance(value, SEQUENCES):
        return from_sequence(value, name)
    if hasattr(type(value), "columns"):
        if hasattr(value, "iloc"):
            return from_pandas_table(value, name)
        if hasattr(value, "column_names"):
            return from_arrow_or_polars_table(value, value.schema.types, name)
        if hasattr(type(value), "get_columns"):
            return from_arrow_or_polars_table(value, value.dtypes, name)
    return from_column(value, name)


cdef ndarray from_sequence(object sequence, str name):
    cdef ndarray array = any_array(sequence, name)
    if cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array):
        return array
    if cnp.PyArray_ISOBJECT(array) and array.ndim == 1:
        return array
    if not cnp.PyArray_ISOBJECT(array) and holds_items(array.descr, sequence, name):
        return array
    return np.array(nested_objects(sequence, array.ndim, name), dtype=object)


cdef bint holds_items(cnp.dtype dtype, object sequence, str name) except -1:
    """Whether `dtype`, which NumPy chose for a nested sequence, holds each item unchanged."""
    cdef bint is_float = dtype.kind == b"f" or dtype.kind == b"c"
    cdef bint is_text = dtype.kind == b"U"
    for item in sequence:
        if isinstance(item, float):
            if not is_float:
                return False
        elif isinstance(item, str):
            # A fixed-width string drops the NULs at its end.
            if not is_text or (len(<str>item) and (<str>item)[-1] == "\0"):
                return False
        elif isinstance(item, int):
            if not is_float or (abs(item) > EXACT_INTEGER_LIMIT and int(float(item)) != item):
                return False
        elif isinstance(item, bytes):
            if dtype.kind != b"S" or item.endswith(b"\0"):
                return False
        elif cnp.PyArray_CheckExact(item):
            if not holds_array(dtype, <ndarray>item):
                return False
        elif type(item) is list or isinstance(item, SEQUENCES):
            if not holds_items(dtype, item, name):
                return False
        elif type(item) is not dtype.type or dtype.kind == b"M" or dtype.kind == b"m":
            if not holds_array(dtype, lossless_array(item, name)):
                return False
    return True


cdef bint holds_array(cnp.dtype dtype, ndarray array) except -1:
    """Whether `dtype`, which is at least as wide as the array's, holds its values unchanged."""
    if array.descr is dtype or array.dtype == dtype:
        return True
    kind, new_kind = array.dtype.kind, chr(dtype.kind)
    if kind in "iu" and new_kind in "fc":
        large = array[np.abs(array.astype(np.float64)) >= EXACT_INTEGER_LIMIT]
        return all([int(float(number)) == number for number in large.tolist()])
    if kind in "biufc":
        return new_kind in "biufc"
    if kind in "Mm" and new_kind == kind:  # A finer unit covers fewer years.
        try:
            return array.astype(dtype).astype(array.dtype).tobytes() == array.tobytes()
        except OverflowError:
            return False
    if kind == "V":  # The number types of ml_dtypes have this kind too.
        return new_kind in "fcV"
    return new_kind == kind


cdef object nested_objects(object value, int ndim, str name):
    """The same nesting, with each array in it made an array of objects."""
    if ndim == 0:
        return value
    if isinstance(value, SEQUENCES):
        return [nested_objects(item, ndim - 1, name) for item in value]
    return as_objects(lossless_array(value, name))


cdef ndarray as_objects(ndarray array):
    if array.dtype.kind in "Mm":  # astype would turn nanoseconds into plain integers.
        return np.fromiter(array.flat, object, array.size).reshape(np.shape(array))
    return array.astype(object, copy=False)


cdef bint may_be_rounded(ndarray array) except -1:
    """Whether an array of floats has values so large that they could be rounded integers."""
    cdef const double* values = <const double*>array.data
    cdef double limit = EXACT_INTEGER_LIMIT
    cdef Py_ssize_t k, large = 0
    if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64 and (
        cnp.PyArray_ISCARRAY_RO(array) or cnp.PyArray_ISFARRAY_RO(array)
    ):
        for k in range(cnp.PyArray_SIZE(array)):
            large += fabs(values[k]) >= limit
        return large > 0
    return (np.abs(array) >= 2.0 ** (np.finfo(array.dtype).nmant + 1)).any()


cdef inline bint is_inexact(ndarray array) noexcept:
    return cnp.PyArray_ISFLOAT(array) or cnp.PyArray_ISCOMPLEX(array)


@functools.lru_cache
def kind_of_type(str name):
    """Sorts the names that the libraries give to their column types."""
    if re.match(r"(torch\.)?(b?float|double|halffloat|complex)", name, re.IGNORECASE):
        return "float"
    return "integer" if re.match(r"u?int(8|16|32|64)|bool", name, re.IGNORECASE) else "other"


cdef bint all_floats(object column_types) except -1:
    for column_type in column_types:
        if getattr(column_type, "kind", None) != "f" and kind_of_type(str(column_type)) != "float":
            return False
    return True


cdef ndarray from_column(object column, str name):
    """A Series, an Arrow array, or anything else that NumPy can read."""
    # Arrow's own conversion fills the nulls of a chunked dictionary column with other values.
    if hasattr(type(column), "num_chunks") and hasattr(column.type, "index_type"):
        column = column.cast(column.type.value_type)
    cdef ndarray array = any_array(column, name)
    if is_inexact(array):
        # Integers become floats to make room for NaN, where some of them are missing.
        if cnp.PyArray_SIZE(array) <= QUICK_SCAN_SIZE and not may_be_rounded(array):
            return array
        column_type = getattr(column, "dtype", getattr(column, "type", array.dtype))
        if all_floats([column_type]) or not may_be_rounded(array):
            return array
    elif not cnp.PyArray_ISSTRING(array):
        return array
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(column, method) and array.ndim:
            items = getattr(column, method)()
            if not is_inexact(array):
                return array if holds_items(array.descr, items, name) else np.array(items, object)
            if array.ndim > 1:  # Polars lists each row of a struct as a dict.
                items = [list(row.values()) if isinstance(row, dict) else row for row in items]
            objects = np.array(items, object)
            present = ~np.isnan(array)
            return array if (objects[present] == array[present]).all() else objects
    return array


cdef ndarray from_pandas_table(object table, str name):
    cdef ndarray array = any_array(table, name)
    # pandas hands out several columns read-only when they are a view of one array of its own.
    if array.ndim == 2 and array.shape[1] > 1 and not cnp.PyArray_ISWRITEABLE(array):
        return array
    if is_inexact(array):
        if cnp.PyArray_SIZE(array) <= QUICK_SCAN_SIZE and not may_be_rounded(array):
            return array
        if all_floats(set(table.dtypes)) or not may_be_rounded(array):
            return array
    elif array.dtype.kind not in "Mm" or len(set(table.dtypes)) == 1:
        return array
    return join_columns([column for _, column in table.items()], name)


cdef ndarray from_arrow_or_polars_table(object table, object column_types, str name):
    """These libraries convert a table of mixed types by casting, even dates to numbers."""
    cdef ndarray array
    kinds = {kind_of_type(str(column_type)) for column_type in column_types}
    if "other" not in kinds:
        array = any_array(table, name)
        if "integer" not in kinds or cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array):
            return array
        if is_inexact(array) and not may_be_rounded(array):
            return array
    columns = table.columns if hasattr(table, "column_names") else table.get_columns()
    return join_columns(columns, name)


cdef ndarray join_columns(object columns, str name):
    cdef list arrays = []
    for column in columns:
        if str(getattr(column, "dtype", "")).endswith("Int128"):  # NumPy has no such type.
            column = column.to_list()
        arrays.append(lossless_array(column, name))
    kinds = {array.dtype.kind if array.ndim == 1 else "O" for array in arrays}
    if kinds <= set("biufc") or kinds == {"M"} or kinds == {"m"}:
        common = np.result_type(*{array.dtype for array in arrays})
        if all([holds_array(common, array) for array in arrays]):
            return np.column_stack(arrays)
    cdef ndarray joined = np.empty((len(arrays[0]), len(arrays)), object)
    for k, array in enumerate(arrays):
        joined[:, k] = as_objects(array) if array.ndim == 1 else np.fromiter(array, object)
    return joined
