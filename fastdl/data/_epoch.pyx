"""Takes the same rows from several arrays, a batch at a time."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from numpy cimport ndarray

from fastdl._core.arrays cimport view_of
from fastdl.data._gather cimport Source

import numpy as np

from fastdl._core.scalars import batch_size_at
from fastdl.data._permute import permutation

cnp.import_array()


@cython.final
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
            if cnp.PyArray_Check(source.array):  # The user may reshape the original in place.
                source.array = view_of(source.array)
            if source.rows != self.rows:
                lengths = [each.rows for each in self.sources]
                raise ValueError(f"the arrays must be equally long on axis {axis}, not {lengths}")

    def arguments(self):
        """The arrays and the axes that would make this data set again."""
        return tuple(zip(*[(source.array, source.axis) for source in self.sources]))

    def take(self, ndarray order not None):
        """The rows in `order`, which must be contiguous int64 and in range."""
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


# Formatting a name would be a large part of a small call.
cdef tuple NAMES = ("array 0", "array 1", "array 2")


cdef inline str name_of(Py_ssize_t index):
    return NAMES[index] if index < len(NAMES) else f"array {index}"


cdef class Cursor:
    """A place in the stream of batches.

    Only compiled code moves it, so a signal handler never sees it half moved.
    """

    cdef readonly object epoch
    # The rows of the epoch that all ranks together have yielded.
    cdef readonly Py_ssize_t position
    # Whether an iterator has advanced from here. If so, the next iterator starts a new epoch.
    cdef readonly bint started
    # Whether that iterator has neither run out nor been discarded, and its batch size.
    cdef readonly bint in_loop
    cdef readonly Py_ssize_t batch_size

    def __cinit__(self, epoch=0, Py_ssize_t position=0):
        self.epoch = epoch
        self.position = position

    def place(self):
        """The epoch and the position, read together."""
        return self.epoch, self.position

    cpdef tuple next_start(self):
        """The epoch and the position at which a new iterator would start."""
        return (self.epoch + 1, 0) if self.started else (self.epoch, self.position)


cpdef tuple split_rows(batches, rows, size):
    """How many batches each rank makes of `rows`, and how many rows all ranks then yield."""
    world_size = batches._world_size
    whole, rest = divmod(rows, size * world_size)
    if batches._drop_last or not rest:
        return whole, rows - rest
    if batches._merge_last and whole:
        return whole, rows
    repeated = max(0, world_size - rest)
    return whole + 1, rows + repeated


cdef ndarray share_of_rank(order, start, end, rank, world_size):
    """One rank's part of order[start:end]. `end` may be past the order, which then wraps round."""
    share = order[start + rank : end : world_size]
    if world_size == 1:
        return share
    following = start + rank + len(share) * world_size
    if following < end:  # This rank has no row for the last batch, so it repeats one.
        return np.append(share, order[following % len(order)])
    return share.copy()


@cython.final
@cython.no_gc_clear
cdef class Epoch:
    """An iterator over a `Batches`. It leaves that object alone until its first batch is ready."""

    cdef object batches
    cdef Dataset data
    cdef ndarray order
    cdef Cursor cursor  # None until the first batch.
    cdef object last_batch
    cdef Py_ssize_t batch_size, world_size, count, yielded
    cdef bint reuse, busy, exhausted

    def __cinit__(self, batches):
        self.batches = batches
        self.data = batches._data
        self.world_size = batches._world_size
        self.reuse = batches._reuse

    def __dealloc__(self):
        if self.cursor is not None:
            self.cursor.in_loop = False

    def __iter__(self):
        return self

    def __length_hint__(self):
        if self.cursor is not None:
            return self.count - self.yielded
        epoch, start = self.batches._cursor.next_start()
        size = batch_size_at(self.batches._batch_size, epoch)
        count, _ = split_rows(self.batches, self.data.rows - start, size)
        return count

    def __next__(self):
        if self.busy:
            raise RuntimeError("this epoch is in use by another thread")
        self.busy = True
        try:
            batch = self.first_batch() if self.cursor is None else self.next_batch(self.cursor)
        finally:
            self.busy = False
        if batch is None:
            raise StopIteration
        return batch

    cdef inline object first_batch(self):
        batches = self.batches
        epoch, start = (<Cursor?>batches._cursor).next_start()
        self.batch_size = batch_size_at(batches._batch_size, epoch)
        self.count, used = split_rows(batches, self.data.rows - start, self.batch_size)
        if batches._shuffle:
            order = permutation(self.data.rows, batches._seed, epoch)
        else:
            order = np.arange(self.data.rows, dtype=np.int64)
        self.order = share_of_rank(order, start, start + used, batches._rank, self.world_size)

        cdef Cursor cursor = Cursor(epoch, start)
        cursor.started = cursor.in_loop = True
        cursor.batch_size = self.batch_size
        batch = self.next_batch(cursor)
        self.cursor = batches._cursor = cursor
        return batch

    cdef inline object next_batch(self, Cursor cursor):
        """The next batch, or None after the last. The last takes all the rows that remain."""
        if self.yielded == self.count:
            if not self.exhausted:
                self.exhausted = True
                self.order = self.last_batch = None
                cursor.epoch += 1
                cursor.position = 0
                cursor.started = cursor.in_loop = False
            return None
        cdef bint is_last = self.yielded == self.count - 1
        cdef Py_ssize_t first = self.yielded * self.batch_size
        cdef Py_ssize_t rows = self.order.shape[0] - first if is_last else self.batch_size
        batch = self.data.gather(self.order, first, rows, self.last_batch)
        if self.reuse:
            self.last_batch = batch
        self.yielded += 1
        cursor.position = self.data.rows if is_last else cursor.position + rows * self.world_size
        return batch
