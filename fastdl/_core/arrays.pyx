"""The rules for arrays that are read and arrays that are written. Every driver applies them."""

from fastdl._core.scalars cimport check_integer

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
    for item in value if isinstance(value, (list, tuple)) else (value,):
        refuse_masked(item, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} does not form an array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from None


cdef object numeric_frame(object value):
    """NumPy would box each value of a DataFrame that has a boolean or a nullable column."""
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
    if cnp.PyArray_ISOBJECT(array):
        array = any_array(array.tolist(), name) if cnp.PyArray_SIZE(array) else array.astype(float)
    if cnp.PyArray_ISFLOAT(array) or cnp.PyArray_ISINTEGER(array) or cnp.PyArray_ISBOOL(array):
        return array
    refuse_non_numeric_column(value, name)
    found = array.dtype if cnp.PyArray_NDIM(array) else type(value).__name__
    raise TypeError(f"{name} must hold real numbers, not {found}")


cdef bint overlaps_itself(ndarray array) noexcept:
    cdef int axes[MAX_DIMS]
    cdef Py_ssize_t extent = cnp.PyArray_ITEMSIZE(array), stride, length
    cdef int k
    if cnp.PyArray_ISONESEGMENT(array):
        return False
    memory_order(array, axes)
    for k in reversed(range(array.ndim)):
        length, stride = array.shape[axes[k]], abs(array.strides[axes[k]])
        if length > 1 and stride < extent:
            return True
        extent += (length - 1) * stride
    return False


cdef ndarray writable_array(object value, str name):
    """An array to write where it is: never a copy."""
    if not cnp.PyArray_Check(value):
        if hasattr(value, "detach"):
            mend = ".detach().numpy() gives one that shares the tensor's memory"
        elif hasattr(value, "__iter__") and not hasattr(value, "__array__"):
            mend = "hold several arrays in a list, tuple or dict"
        else:
            mend = "make one with np.array, and use it in place of this from then on"
        raise TypeError(
            f"{name} is written in place, so it must be a NumPy array, not "
            f"{type(value).__name__}; {mend}"
        )
    refuse_masked(value, name)
    if not cnp.PyArray_ISWRITEABLE(<ndarray>value):
        raise ValueError(f"{name} is read-only; make a writable one with .copy() and keep it")
    if overlaps_itself(<ndarray>value):
        raise ValueError(
            f"{name} has strides that make its elements overlap, as in a broadcast; "
            "make a whole one with .copy() and keep it"
        )
    return <ndarray>value


cdef ndarray writable_floats(object value, str name):
    cdef ndarray array = writable_array(value, name)
    if is_native_float(array):
        return array
    if cnp.PyArray_TYPE(array) not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64):
        raise TypeError(
            f"{name} is written in place, so it must be float32 or float64, not {array.dtype}; "
            "convert it once with .astype(np.float32) and keep the result"
        )
    raise ValueError(
        f"{name} is written in place, so it must be aligned and in native byte order; "
        f"convert it once with .astype(np.{array.dtype.name}) and keep the result"
    )


cpdef int check_shape(ndarray array, str name, ndarray model, str model_name) except -1:
    if not cnp.PyArray_SAMESHAPE(array, model):
        raise ValueError(
            f"{name} has shape {(<object>array).shape}, but {model_name} has shape "
            f"{(<object>model).shape}; they must be equal"
        )
    return 0


cdef int check_dtype(ndarray array, str name, ndarray model, str model_name) except -1:
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(model):
        raise TypeError(
            f"{name} is {array.dtype}, but {model_name} is {model.dtype}; they must be the same"
        )
    return 0


cdef ndarray check_packed(
    object value, str name, int typenum, Py_ssize_t rows, Py_ssize_t columns, bint written
):
    """One of fastdl's own buffers, in C order. With -1 rows, it is a vector."""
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
    cdef Py_ssize_t index = check_integer(axis, "axis", -MAX_DIMS)
    if not -ndim <= index < ndim:
        raise ValueError(f"axis {index} is out of range for {name}, which has shape {array.shape}")
    return index + ndim if index < 0 else index


cdef int float_type(ndarray array) noexcept:
    """The narrower of float32 and float64 that holds the array's values."""
    cdef Py_ssize_t widest = 4 if cnp.PyArray_ISFLOAT(array) else 2
    return cnp.NPY_FLOAT32 if cnp.PyArray_ITEMSIZE(array) <= widest else cnp.NPY_FLOAT64


cdef void memory_order(ndarray array, int* axes) noexcept:
    """Lists the axes from the longest stride to the shortest.

    An axis of length 1, or a broadcast one, says nothing about the order and keeps its place.
    """
    cdef int places[MAX_DIMS]
    cdef int count = 0, axis, k
    for axis in range(array.ndim):
        axes[axis] = axis
        if array.shape[axis] <= 1 or array.strides[axis] == 0:
            continue
        k = count
        places[count] = axis
        count += 1
        while k and abs(array.strides[axes[places[k - 1]]]) < abs(array.strides[axis]):
            axes[places[k]] = axes[places[k - 1]]
            k -= 1
        axes[places[k]] = axis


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
    """An array to read that the loops can read: itself, or else a converted copy."""
    cdef ndarray array = real_array(value, name)
    return array if is_native_float(array) else cnp.PyArray_Cast(array, float_type(array))


cpdef cnp.dtype float_dtype(object dtype):
    cdef cnp.dtype found = None if dtype is None else np.dtype(dtype)
    if found is None or found.num not in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) or not found.isnative:
        raise TypeError(f"dtype must be float32 or float64, not {dtype}")
    return found
