# One description of strided memory, for NumPy's arrays and other libraries' tensors alike.

cimport numpy as cnp
from numpy cimport ndarray

from fastdl._core.loops cimport FDL_FLOAT32, FDL_FLOAT64


cdef extern from "numpy/arrayobject.h":
    object PyArray_New(type, int, cnp.npy_intp*, int, cnp.npy_intp*, void*, int, int, void*)


cdef enum:
    MAX_DIMS = 64
    OTHER_PRECISION = -1  # Values of a type that the loops cannot read.


# A view owns nothing: its memory, shape and strides belong to the array or tensor.
cdef struct View:
    char* data  # The first value, which need not be aligned. NULL for an absent operand.
    const Py_ssize_t* shape
    const Py_ssize_t* strides
    Py_ssize_t stride_unit  # In bytes. NumPy counts strides in bytes, and DLPack in values.
    Py_ssize_t itemsize
    int ndim
    int precision  # How values are stored: FDL_FLOAT32, FDL_FLOAT64 or OTHER_PRECISION.


cdef inline View describe_array(ndarray array) noexcept:
    cdef int precision = OTHER_PRECISION
    if cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32:
        precision = FDL_FLOAT32
    elif cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64:
        precision = FDL_FLOAT64
    return View(
        data=array.data,
        shape=<const Py_ssize_t*>array.shape,
        strides=<const Py_ssize_t*>array.strides,
        stride_unit=1,
        itemsize=cnp.PyArray_ITEMSIZE(array),
        ndim=array.ndim,
        precision=precision,
    )


cdef inline ndarray array_over(const View* view, int typenum):
    """A writable array of the view's memory, which it does not keep alive."""
    cdef cnp.npy_intp strides[MAX_DIMS]
    cdef int axis
    for axis in range(view.ndim):
        strides[axis] = byte_stride(view, axis)
    return PyArray_New(
        ndarray, view.ndim, <cnp.npy_intp*>view.shape, typenum, strides, view.data, view.itemsize,
        cnp.NPY_ARRAY_WRITEABLE, NULL,
    )


cdef inline Py_ssize_t byte_stride(const View* view, int axis) noexcept nogil:
    return view.strides[axis] * view.stride_unit


cdef inline Py_ssize_t stride_length(const View* view, int axis) noexcept nogil:
    """The stride in bytes, without its sign."""
    cdef Py_ssize_t stride = byte_stride(view, axis)
    return -stride if stride < 0 else stride


cdef inline size_t value_count(const View* view) noexcept nogil:
    cdef size_t count = 1
    cdef int axis
    for axis in range(view.ndim):
        count *= view.shape[axis]
    return count


cdef inline bint same_shape(const View* a, const View* b) noexcept nogil:
    cdef int axis
    if a.ndim != b.ndim:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


cdef inline bint same_elements(const View* a, const View* b) noexcept nogil:
    """Whether each index leads to the same bytes in both views."""
    cdef int axis
    if a.data != b.data or a.itemsize != b.itemsize or not same_shape(a, b):
        return False
    for axis in range(a.ndim):
        if a.shape[axis] > 1 and byte_stride(a, axis) != byte_stride(b, axis):
            return False
    return True


cdef inline bint is_c_contiguous(const View* view) noexcept nogil:
    cdef Py_ssize_t expected = view.itemsize
    cdef int axis
    for axis in reversed(range(view.ndim)):
        if view.shape[axis] > 1 and byte_stride(view, axis) != expected:
            return False
        expected *= view.shape[axis]
    return True


cdef inline void sort_axes_by_stride(const View* view, int* axes) noexcept nogil:
    """Lists the axes from the longest stride to the shortest.

    An axis of length 1, or a broadcast one, says nothing about the order and keeps its place.
    """
    cdef int places[MAX_DIMS]  # The places in `axes` that take part in the insertion sort.
    cdef int count = 0, axis, k
    for axis in range(view.ndim):
        axes[axis] = axis
        if view.shape[axis] <= 1 or view.strides[axis] == 0:
            continue
        k = count
        places[count] = axis
        count += 1
        while k and stride_length(view, axes[places[k - 1]]) < stride_length(view, axis):
            axes[places[k]] = axes[places[k - 1]]
            k -= 1
        axes[places[k]] = axis


cdef inline bint overlaps_itself(const View* view) noexcept nogil:
    """Whether two indices may lead to the same bytes, as in a broadcast."""
    cdef int axes[MAX_DIMS]
    cdef Py_ssize_t extent = view.itemsize, stride, length
    cdef int k
    sort_axes_by_stride(view, axes)
    for k in reversed(range(view.ndim)):
        length = view.shape[axes[k]]
        stride = stride_length(view, axes[k])
        if length > 1 and stride < extent:
            return value_count(view) > 0
        extent += (length - 1) * stride
    return False
