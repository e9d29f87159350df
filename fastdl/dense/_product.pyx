"""Matrix products by NumPy's own BLAS, in strips for our pool and in blocks for the cache.

It calls the inner loop of `np.matmul`, which needs no GIL and works with whichever BLAS NumPy has.
"""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from numpy cimport ndarray, npy_intp

from fastdl._core.arrays cimport is_native_float, precision_of
from fastdl._core.loops cimport ceil_div, even_share, share_of
from fastdl._core.runtime cimport parallel, release_gil, restore_gil

import numpy as np

cnp.import_array()


cdef extern from "numpy/ufuncobject.h":
    ctypedef void (*PyUFuncGenericFunction)(char**, npy_intp*, npy_intp*, void*) noexcept nogil

    ctypedef struct PyUFuncObject:
        PyUFuncGenericFunction* functions


cdef enum:
    # Multiply-adds: about 10 microseconds, well above the cost of handing a strip to a worker.
    STRIP_WORK = 1 << 20
    # A product with little arithmetic is still shared if it reads this much per strip. Otherwise
    # one core would pull all of the operands out of the other cores' caches.
    STRIP_BYTES = 32 << 10
    # Every strip of rows reads the whole of b, which fewer rows than this do not repay.
    STRIP_ROWS = 32
    # The narrowest tile of a BLAS kernel.
    GRAIN = 4

# OpenBLAS's AVX-512 kernels multiply small matrices where they lie. Larger ones it first copies
# into a packed form, which is too costly for a small batch. Cutting such a product into small blocks
# made it 10 to 40% faster.
cdef enum:
    # What OpenBLAS counts as small: in multiply-adds and, where b is transposed, in outputs.
    SMALL_WORK = 1_000_000
    SMALL_OUTPUTS = 1200
    # A block's columns of b should stay in the L1 cache, and its rows of a in the L2 cache.
    PANEL_BYTES = 32 << 10
    BAND_BYTES = 512 << 10
    # Its tiles are 6 rows of 2 or 4 cache lines, or else 4 by 4 dot products.
    TILE_ROWS = 6
    TILE_BYTES = 128
    DOT_COLUMNS = 8
    DOT_DEPTH = 64  # Shorter ones do not repay summing their lanes.
    # Packing b is repaid by more rows than this, and twice as many where it also transposes.
    FEW_ROWS = 64
    # Packing a is repaid by more columns than this.
    FEW_COLUMNS = 32

cdef PyUFuncGenericFunction loops[2]
for precision, signature in enumerate(["ff->f", "dd->d"]):
    loops[precision] = (<PyUFuncObject*><void*>np.matmul).functions[
        <Py_ssize_t>np.matmul.types.index(signature)
    ]


cdef struct Matrix:
    char* data
    npy_intp row_stride, column_stride

cdef struct Extent:
    npy_intp rows, columns

cdef struct ProductJob:
    PyUFuncGenericFunction loop
    Matrix a, b, out
    npy_intp depth  # The inner dimension.
    Extent whole, strip, block


cdef void run_block(const ProductJob* job, npy_intp row, npy_intp column, Extent size) noexcept nogil:
    cdef char* data[3]
    cdef npy_intp[4] sizes = [1, size.rows, job.depth, size.columns]
    cdef npy_intp[9] strides = [
        0, 0, 0,  # Between the matrices of a stack.
        job.a.row_stride, job.a.column_stride,
        job.b.row_stride, job.b.column_stride,
        job.out.row_stride, job.out.column_stride,
    ]
    data[0] = job.a.data + row * job.a.row_stride
    data[1] = job.b.data + column * job.b.column_stride
    data[2] = job.out.data + row * job.out.row_stride + column * job.out.column_stride
    job.loop(data, sizes, strides, NULL)


cdef void run_strip(void* context, size_t index) noexcept nogil:
    cdef const ProductJob* job = <const ProductJob*>context
    cdef bint by_rows = job.strip.rows < job.whole.rows
    cdef npy_intp row = index * job.strip.rows if by_rows else 0
    cdef npy_intp left = 0 if by_rows else index * job.strip.columns, column
    cdef npy_intp bottom = min(row + job.strip.rows, job.whole.rows)
    cdef npy_intp right = min(left + job.strip.columns, job.whole.columns)
    cdef Extent size
    while row < bottom:
        size.rows, column = min(job.block.rows, bottom - row), left
        while column < right:
            size.columns = min(job.block.columns, right - column)
            run_block(job, row, column, size)
            column += size.columns
        row += size.rows


cdef Extent choose_strip(const ProductJob* job, size_t strips, bint by_rows) noexcept:
    cdef Extent strip = job.whole
    # Each strip reads the whole of the other operand, so that should be the smaller one.
    if strip.rows >= strip.columns or (by_rows and <size_t>strip.rows >= strips * STRIP_ROWS):
        strip.rows = share_of(strip.rows, strips, GRAIN)
    else:
        strip.columns = share_of(strip.columns, strips, GRAIN)
    return strip


cdef Extent choose_block(const ProductJob* job, npy_intp itemsize) noexcept:
    """A block that is multiplied where it lies, or the whole strip where packing is better."""
    cdef npy_intp rows = job.strip.rows, depth_bytes = job.depth * itemsize, columns, most, tile
    cdef bint suits
    if job.b.column_stride == itemsize:
        columns, tile = TILE_BYTES // itemsize, TILE_ROWS
        columns *= 2 if 2 * columns * depth_bytes <= PANEL_BYTES else 1
        suits, most = columns * depth_bytes <= PANEL_BYTES or rows <= FEW_ROWS, SMALL_WORK
    else:
        columns, tile = DOT_COLUMNS, GRAIN
        suits = job.depth >= DOT_DEPTH and (
            (rows <= 2 * FEW_ROWS and rows * depth_bytes <= BAND_BYTES)
            or job.strip.columns <= FEW_COLUMNS
        )
        most = SMALL_OUTPUTS // DOT_COLUMNS
    most = min(most, SMALL_WORK // (columns * job.depth)) // tile * tile
    if not suits or not most:
        return job.strip
    return Extent(even_share(rows, most, tile), columns)


cdef inline Matrix matrix_of(ndarray array, ndarray out, bint transposed) except *:
    if array.ndim != 2 or not is_native_float(array) or precision_of(array) != precision_of(out):
        raise TypeError("a product needs three matrices of one float dtype")
    return Matrix(array.data, array.strides[transposed], array.strides[not transposed])


def multiply(
    ndarray a not None, ndarray b not None, ndarray out not None,
    size_t strips, bint in_blocks, bint by_rows=False,
):
    """out ← a @ b, in up to `strips` pieces. For more than one, hold the BLAS to one thread.

    With `by_rows`, each strip is a contiguous part of out's memory where that is efficient.
    """
    cdef ProductJob job
    cdef bint transposed = not cnp.PyArray_IS_C_CONTIGUOUS(out)  # Then outᵀ ← bᵀ @ aᵀ.
    cdef size_t work, largest
    cdef PyThreadState* state
    job.out = matrix_of(out, out, transposed)
    job.a = matrix_of(b if transposed else a, out, transposed)
    job.b = matrix_of(a if transposed else b, out, transposed)
    if b.shape[0] != a.shape[1] or out.shape[0] != a.shape[0] or out.shape[1] != b.shape[1]:
        raise ValueError("the shapes of a product do not match")
    if not cnp.PyArray_SIZE(out):
        return
    job.loop, job.depth = loops[precision_of(out)], a.shape[1]
    job.whole = Extent(out.shape[transposed], out.shape[not transposed])
    largest = max(cnp.PyArray_NBYTES(a), cnp.PyArray_NBYTES(b), cnp.PyArray_NBYTES(out))
    work = max(<size_t>cnp.PyArray_SIZE(out) * job.depth, largest * (STRIP_WORK // STRIP_BYTES))
    job.strip = choose_strip(&job, max(min(strips, work // STRIP_WORK), <size_t>1), by_rows)
    job.block = job.strip
    if in_blocks and job.depth and (work > SMALL_WORK or cnp.PyArray_SIZE(out) > SMALL_OUTPUTS):
        job.block = choose_block(&job, cnp.PyArray_ITEMSIZE(out))
    strips = ceil_div(job.whole.rows, job.strip.rows)
    strips *= ceil_div(job.whole.columns, job.strip.columns)
    state = release_gil(work)  # A multiply-add takes about as long as moving a byte.
    parallel(run_strip, &job, strips, work, False)
    restore_gil(state)
