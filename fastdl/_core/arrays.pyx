"""The rules for arrays that are read and arrays that are written. All topics apply them."""

from fastdl._core.scalars cimport check_integer
from fastdl._core.views cimport View, describe_array, overlaps_itself, sort_axes_by_stride

import numpy as np

from fastdl._core.tables import refuse_non_numeric_column

cnp.import_array()

MAX_DIMENSIONS = MAX_DIMS


cdef int refuse_masked(object value, str name) except -1:
    # Only a subclass can be masked, and asking for np.ma would import it.
    if not cnp.PyArray_CheckExact(value) and cnp.PyArray_Check(value):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a masked array, and its mask would be ignored; use .filled(value)"
            )
    return 0


cpdef ndarray any_array(object value, str name):
    """An array to read, of any dtype."""
    if cnp.PyArray_CheckExact(value):
        return <ndarray>value
    items = value if isinstance(value, (list, tuple)) else (value,)
    for item in items:
        refuse_masked(item, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} does not form an array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


cdef object numeric_frame(object value):
    """Converts a DataFrame of numbers to an array, and returns anything else as it is.

    With a boolean or a nullable column, `np.asarray` would make a Python object of each value.
    """
    if not hasattr(value, "columns") or not hasattr(value, "to_numpy"):
        return value
    dtypes = set(value.dtypes)
    if len(dtypes) == 0 or not all([getattr(dtype, "kind", "O") in "biuf" for dtype in dtypes]):
        return value
    if all([isinstance(dtype, np.dtype) for dtype in dtypes]):
        return value.to_numpy(np.result_type(*dtypes))
    return value.to_numpy(np.float64, na_value=np.nan)


cpdef ndarray real_array(object value, str name):
    """An array to read, of booleans, integers or floats."""
    source = value if cnp.PyArray_Check(value) else numeric_frame(value)
    cdef ndarray array = any_array(source, name)
    if cnp.PyArray_ISOBJECT(array):  # Lets NumPy infer a dtype from the objects.
        array = any_array(array.tolist(), name) if cnp.PyArray_SIZE(array) else array.astype(float)
    if cnp.PyArray_ISFLOAT(array) or cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array):
        return array
    refuse_non_numeric_column(value, name)
    found = array.dtype if cnp.PyArray_NDIM(array) else type(value).__name__
    raise TypeError(f"{name} must hold real numbers, not {found}")


cdef inline bint has_overlapping_elements(ndarray array) noexcept:
    if cnp.PyArray_ISONESEGMENT(array):
        return False
    cdef View view = describe_array(array)
    return overlaps_itself(&view)


cdef ndarray writable_array(object value, str name):
    """The array itself, never a copy, after checking that it can be written in place."""
    if not cnp.PyArray_Check(value):
        if hasattr(value, "detach"):
            advice = ".detach().numpy() gives one that shares the tensor's memory"
        elif hasattr(value, "__iter__") and not hasattr(value, "__array__"):
            advice = "hold several arrays in a list, tuple or dict"
        else:
            advice = "convert it once with np.array, and use the result from then on"
        raise TypeError(
            f"{name} is written in place, so it must be a NumPy array, not "
            f"{type(value).__name__}; {advice}"
        )
    refuse_masked(value, name)
    if not cnp.PyArray_ISWRITEABLE(<ndarray>value):
        raise ValueError(
            f"{name} is read-only; make a writable copy with .copy(), and use that from then on"
        )
    if has_overlapping_elements(<ndarray>value):
        raise ValueError(
            f"{name} has strides that make its elements overlap, as in a broadcast; "
            "make a copy with .copy(), and use that from then on"
        )
    return <ndarray>value


cdef ndarray updatable_floats(object value, str name):
    """A parameter or state, which the optimizers' loops update in place. It may be unaligned."""
    if (  # The usual case, in few instructions.
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_CHKFLAGS(<ndarray>value, cnp.NPY_ARRAY_CARRAY)
        and has_native_floats(<ndarray>value)
    ):
        return <ndarray>value
    cdef ndarray array = writable_array(value, name)
    if has_native_floats(array):
        return array
    if cnp.PyArray_TYPE(array) not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        raise TypeError(
            f"{name} is written in place, so it must be float32 or float64, not {array.dtype}; "
            "convert it once with .astype(np.float32) and keep the result"
        )
    raise ValueError(
        f"{name} is written in place, so it must be in native byte order; "
        f"convert it once with .astype(np.{array.dtype.name}) and keep the result"
    )


cdef ndarray writable_floats(object value, str name):
    """An array that any loop can write in place, which requires it to be aligned too."""
    cdef ndarray array = updatable_floats(value, name)
    if not is_native_float(array):
        raise ValueError(
            f"{name} is written in place, so it must be aligned; "
            "make a copy with .copy(), and use that from then on"
        )
    return array


cpdef int check_shape(ndarray array, str name, ndarray expected, str expected_name) except -1:
    if not cnp.PyArray_SAMESHAPE(array, expected):
        raise ValueError(
            f"{name} has shape {(<object>array).shape}, but {expected_name} has shape "
            f"{(<object>expected).shape}; they must be equal"
        )
    return 0


cdef int check_dtype(ndarray array, str name, ndarray expected, str expected_name) except -1:
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(expected):
        raise TypeError(
            f"{name} is {array.dtype}, but {expected_name} is {expected.dtype}; "
            "they must be the same"
        )
    return 0


cdef ndarray check_packed(
    object value, str name, int typenum, Py_ssize_t rows, Py_ssize_t columns, bint written
):
    """Checks one of fastdl's own buffers: a C-ordered matrix, or a vector if `rows` is -1."""
    cdef ndarray array = <ndarray?>value
    if (
        array is None
        or cnp.PyArray_TYPE(array) != typenum
        or not cnp.PyArray_ISCARRAY_RO(array)
        or (written and not cnp.PyArray_ISWRITEABLE(array))
        or array.ndim != (1 if rows < 0 else 2)
        or array.shape[array.ndim - 1] != columns
        or (rows >= 0 and array.shape[0] != rows)
    ):
        raise ValueError(
            f"{name} must be a {'writable, ' if written else ''}C-ordered "
            f"{cnp.PyArray_DescrFromType(typenum)} array of "
            f"shape {(rows, columns) if rows >= 0 else <object>(columns,)}"
        )
    return array


cdef int axis_of(object array, int ndim, object axis, str name) except -1:
    """Checks an `axis` argument, and returns it counted from 0."""
    cdef Py_ssize_t index = check_integer(axis, "axis", -MAX_DIMS)
    if not -ndim <= index < ndim:
        raise ValueError(f"axis {index} is out of range for {name}, which has shape {array.shape}")
    return index + ndim if index < 0 else index


cdef int float_type(ndarray array) noexcept:
    """The narrower of float32 and float64 that holds the array's values."""
    cdef Py_ssize_t max_itemsize = 4 if cnp.PyArray_ISFLOAT(array) else 2
    return cnp.NPY_FLOAT32 if cnp.PyArray_ITEMSIZE(array) <= max_itemsize else cnp.NPY_FLOAT64


cdef void memory_order(ndarray array, int* axes) noexcept:
    """Lists the axes from the longest stride to the shortest."""
    cdef View view = describe_array(array)
    sort_axes_by_stride(&view, axes)


def axes_in_memory(ndarray array not None):
    cdef int axes[MAX_DIMS]
    memory_order(array, axes)
    return [axes[k] for k in range(array.ndim)]


cdef bint is_dense(ndarray array, const int* axes) noexcept:
    """Whether the array, transposed to `axes`, is C-contiguous."""
    cdef Py_ssize_t stride = cnp.PyArray_ITEMSIZE(array)
    cdef int k
    for k in reversed(range(array.ndim)):
        if array.shape[axes[k]] > 1 and array.strides[axes[k]] != stride:
            return False
        stride *= array.shape[axes[k]]
    return True


cpdef ndarray as_floats(object value, str name):
    """The array itself if every loop can read it, or else a float32 or float64 copy."""
    cdef ndarray array = real_array(value, name)
    return array if is_native_float(array) else cnp.PyArray_Cast(array, float_type(array))


cpdef cnp.dtype float_dtype(object dtype):
    cdef cnp.dtype found = None if dtype is None else np.dtype(dtype)
    if found is None or found.num not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) or not found.isnative:
        raise TypeError(f"dtype must be float32 or float64, not {dtype}")
    return found
