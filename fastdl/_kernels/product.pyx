"""Matrix products by NumPy's own BLAS, optionally cut into strips for our pool.

It calls the inner loop of `np.matmul`, which needs no GIL and works with whichever BLAS NumPy has.
"""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from numpy cimport ndarray, npy_intp

from .arrays cimport is_native_float, precision_of
from .loops cimport ceil_div, round_up
from .runtime cimport parallel, release_gil, restore_gil

import numpy as np

cnp.import_array()


cdef extern from "numpy/ufuncobject.h":
    ctypedef void (*PyUFuncGenericFunction)(char**, npy_intp*, npy_intp*, void*) noexcept nogil

    ctypedef struct PyUFuncObject:
        PyUFuncGenericFunction* functions


cdef enum:
    # Multiply-adds: about 10 microseconds, well above the cost of handing a strip to a worker.
    STRIP_WORK = 1 << 20
    # A BLAS kernel's tile divides this.
    GRAIN = 16

cdef PyUFuncGenericFunction loops[2]
for precision, signature in enumerate(["ff->f", "dd->d"]):
    loops[precision] = (<PyUFuncObject*><void*>np.matmul).functions[
        <Py_ssize_t>np.matmul.types.index(signature)
    ]


cdef struct Job:
    PyUFuncGenericFunction loop
    char* data[3]
    npy_intp sizes[4]  # The stack, rows, the inner dimension, and columns.
    npy_intp strides[9]  # Of the three stacks, then two each for a, b and out.
    bint by_rows
    npy_intp strip


cdef void run_strip(void* context, size_t index) noexcept nogil:
    cdef Job job = (<Job*>context)[0]
    cdef npy_intp first = index * job.strip
    if job.by_rows:
        job.sizes[1] = min(job.strip, job.sizes[1] - first)
        job.data[0] += first * job.strides[3]
        job.data[2] += first * job.strides[7]
    else:
        job.sizes[3] = min(job.strip, job.sizes[3] - first)
        job.data[1] += first * job.strides[6]
        job.data[2] += first * job.strides[8]
    job.loop(job.data, job.sizes, job.strides, NULL)


cdef inline int place(Job* job, int operand, ndarray array, ndarray out) except -1:
    if array.ndim != 2 or not is_native_float(array) or precision_of(array) != precision_of(out):
        raise TypeError("a product needs three matrices of one float dtype")
    job.data[operand], job.strides[operand] = array.data, 0
    job.strides[3 + 2 * operand], job.strides[4 + 2 * operand] = array.strides[0], array.strides[1]
    return 0


def multiply(ndarray a not None, ndarray b not None, ndarray out not None, size_t strips):
    """out ← a @ b, in up to `strips` pieces. More than one wants the BLAS on a single thread."""
    cdef Job job
    cdef size_t work, length
    cdef PyThreadState* state
    place(&job, 0, a, out)
    place(&job, 1, b, out)
    place(&job, 2, out, out)
    job.sizes[:] = [1, a.shape[0], a.shape[1], b.shape[1]]
    if b.shape[0] != a.shape[1] or out.shape[0] != a.shape[0] or out.shape[1] != b.shape[1]:
        raise ValueError("the shapes of a product do not match")
    if not cnp.PyArray_SIZE(out):
        return
    # Each strip packs the whole of the other operand, so that should be the smaller one.
    job.loop, job.by_rows = loops[precision_of(out)], a.shape[0] > b.shape[1]
    length = max(a.shape[0], b.shape[1])
    work = cnp.PyArray_SIZE(out) * a.shape[1]
    job.strip = round_up(ceil_div(length, max(min(strips, work // STRIP_WORK), <size_t>1)), GRAIN)
    state = release_gil(work)  # A multiply-add takes about as long as moving a byte.
    parallel(run_strip, &job, ceil_div(length, job.strip), work, False)
    restore_gil(state)
