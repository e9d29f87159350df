"""Takes the same rows from several arrays, a batch at a time."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from numpy cimport ndarray

from fastdl._core.arrays cimport view_of
from fastdl.data._gather cimport Source

cnp.import_array()


cdef class Dataset:
    """Arrays with equally many rows, each along its own axis."""

    cdef tuple sources
    cdef readonly Py_ssize_t rows

    def __cinit__(self, tuple arrays not None, axis):
        cdef Source source
        if not arrays:
            raise TypeError("at least one array is needed")
        axes = axis if isinstance(axis, (tuple, list)) else (axis,) * len(arrays)
        if len(axes) != len(arrays):
            raise ValueError(f"axis has {len(axes)} entries, but there are {len(arrays)} arrays")
        self.sources = tuple([Source(arrays[k], axes[k], name_of(k)) for k in range(len(arrays))])
        self.rows = (<Source>self.sources[0]).rows
        for source in self.sources:
            if cnp.PyArray_Check(source.array):
                source.array = view_of(source.array)
            if source.rows != self.rows:
                lengths = [each.rows for each in self.sources]
                raise ValueError(f"the arrays must be equally long on axis {axis}, not {lengths}")

    def __reduce__(self):
        arrays, axes = zip(*[(source.array, source.axis) for source in self.sources])
        return Dataset, (arrays, axes)

    def take(self, ndarray order not None):
        """`order` is packed int64, and in range."""
        return self.gather(order, 0, order.shape[0], None)

    cdef object gather(self, ndarray order, size_t first, size_t count, object reusable):
        cdef Py_ssize_t k, size = len(self.sources)
        if size == 1:
            return (<Source>self.sources[0]).gather(order, first, count, <ndarray>reusable)
        batch = PyTuple_New(size)
        for k in range(size):
            target = None if reusable is None else (<tuple>reusable)[k]
            rows = (<Source>self.sources[k]).gather(order, first, count, <ndarray>target)
            Py_INCREF(rows)
            PyTuple_SET_ITEM(batch, k, rows)
        return batch


cdef tuple NAMES = ("array 0", "array 1", "array 2")


cdef inline str name_of(Py_ssize_t index):
    return NAMES[index] if index < len(NAMES) else f"array {index}"


cdef class Cursor:
    """How far an epoch of `count` batches of `size` rows has come. It outlives the epoch."""

    cdef readonly Py_ssize_t size, count, yielded
    cdef readonly bint ended, dropped

    def __cinit__(self, Py_ssize_t size, Py_ssize_t count):
        self.size, self.count = size, count


@cython.no_gc_clear
cdef class Epoch:
    """Yields the batches of rows in `order`; the last takes all that remain."""

    cdef Dataset data
    cdef ndarray order
    cdef Cursor cursor
    cdef object last_batch
    cdef bint reuse, busy

    def __cinit__(
        self, Dataset data not None, ndarray order not None, Cursor cursor not None, bint reuse
    ):
        self.data, self.order, self.cursor, self.reuse = data, order, cursor, reuse

    def __dealloc__(self):
        if self.cursor is not None:
            self.cursor.dropped = True

    def __iter__(self):
        return self

    def __length_hint__(self):
        return self.cursor.count - self.cursor.yielded

    def __next__(self):
        cdef Cursor cursor = self.cursor
        if self.busy:
            raise RuntimeError("this epoch is in use by another thread")
        if cursor.yielded == cursor.count:
            cursor.ended, self.order, self.last_batch = True, None, None
            raise StopIteration
        cdef Py_ssize_t first = cursor.yielded * cursor.size, rows = cursor.size
        if cursor.yielded == cursor.count - 1:
            rows = self.order.shape[0] - first
        self.busy = True
        try:
            batch = self.data.gather(self.order, first, rows, self.last_batch)
        finally:
            self.busy = False
        if self.reuse:
            self.last_batch = batch
        cursor.yielded += 1
        return batch
