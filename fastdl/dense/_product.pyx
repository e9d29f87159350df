"""One matrix product on its own, shared between threads."""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.string cimport memset

from fastdl._core.arrays cimport is_native_float, precision_of
from fastdl._core.loops cimport CACHE_LINE, FDL_FLOAT32, itemsize_of, round_up
from fastdl._core.outputs cimport new_output
from fastdl._core.runtime cimport (
    has_fast_bfloat16,
    isa,
    parallel,
    release_gil,
    restore_gil,
    threads,
)
from fastdl.dense._loops cimport (
    FDL_BFLOAT16_EMULATED,
    FDL_BFLOAT16_PAIRS,
    FDL_FULL_PRECISION,
    FDL_PRODUCT_SCRATCH_BYTES,
    FDL_TILE_ROWS,
    fdl_count_pieces,
    fdl_matrix,
    fdl_product,
    fdl_product_loops,
    fdl_product_loops_of,
    fdl_range,
    fdl_run_pieces,
    fdl_share,
)

cnp.import_array()


cdef fdl_operand_format operand_format(object precision) except *:
    """How this CPU multiplies for the setting `precision`, which is None or "bfloat16"."""
    if precision is None:
        return FDL_FULL_PRECISION
    return FDL_BFLOAT16_PAIRS if has_fast_bfloat16() else FDL_BFLOAT16_EMULATED


cdef ndarray new_scratch(size_t size):
    """Working memory with `size` bytes from `scratch_start` on."""
    cdef cnp.npy_intp padded = size + CACHE_LINE
    cdef int axis = 0
    return new_output(1, &padded, &axis, cnp.PyArray_DescrFromType(cnp.NPY_UINT8))


cdef char* scratch_start(ndarray scratch) noexcept:
    return <char*>round_up(<size_t>scratch.data, CACHE_LINE)


cdef struct ProductJob:
    fdl_product product
    const fdl_product_loops* loops
    size_t pieces, line_values
    char* scratch


cdef void multiply_piece(void* context, size_t piece) noexcept nogil:
    cdef const ProductJob* job = <ProductJob*>context
    cdef fdl_range rows = fdl_range(0, job.product.rows)
    cdef fdl_range columns = fdl_range(0, job.product.columns)
    if rows.end > columns.end:  # Every piece reads all of the smaller operand.
        rows = fdl_share(rows.end, piece, job.pieces, FDL_TILE_ROWS)
    else:
        columns = fdl_share(columns.end, piece, job.pieces, job.line_values)
    if rows.first < rows.end and columns.first < columns.end:
        job.loops.multiply(
            &job.product, rows, columns, job.scratch + piece * FDL_PRODUCT_SCRATCH_BYTES
        )


cdef fdl_matrix describe_matrix(ndarray array, ndarray like) except *:
    if array.ndim != 2 or not is_native_float(array) or precision_of(array) != precision_of(like):
        raise TypeError("a product needs three aligned matrices of one float dtype")
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return fdl_matrix(array.data, array.shape[1], 1)
    if cnp.PyArray_IS_F_CONTIGUOUS(array):
        return fdl_matrix(array.data, 1, array.shape[0])
    raise ValueError("a product needs matrices in C or Fortran order")


def multiply(ndarray a not None, ndarray b not None, ndarray out not None, precision=None):
    """Sets out = a @ b. `out` must not overlap the factors."""
    if out.ndim == 2 and not cnp.PyArray_IS_C_CONTIGUOUS(out):
        a, b, out = b.T, a.T, out.T
    cdef ProductJob job
    memset(&job, 0, sizeof(job))
    job.product.a = describe_matrix(a, out)
    job.product.b = describe_matrix(b, out)
    job.product.c = describe_matrix(out, out)
    cdef size_t rows = a.shape[0], depth = a.shape[1], columns = b.shape[1]
    if a.shape[1] != b.shape[0] or out.shape[0] != a.shape[0] or out.shape[1] != b.shape[1]:
        raise ValueError("the shapes of a product's matrices do not match")
    if not cnp.PyArray_ISWRITEABLE(out):
        raise ValueError("out is read-only")
    if precision is not None and precision_of(out) != FDL_FLOAT32:
        raise TypeError("a product in bfloat16 needs float32 matrices")
    if not rows * depth * columns:
        out.fill(0)
        return

    job.product.rows, job.product.depth, job.product.columns = rows, depth, columns
    job.product.format = operand_format(precision)
    job.loops = fdl_product_loops_of(isa(), precision_of(out))
    job.line_values = CACHE_LINE // itemsize_of(precision_of(out))
    # A thin product takes as long as reading its larger operand.
    cdef size_t work = depth * max(rows, columns) * max(min(rows, columns), job.line_values)
    job.pieces = fdl_count_pieces(work, threads())
    cdef ndarray scratch = new_scratch(job.pieces * FDL_PRODUCT_SCRATCH_BYTES)
    job.scratch = scratch_start(scratch)
    cdef PyThreadState* state = release_gil(work)
    fdl_run_pieces(parallel, multiply_piece, &job, job.pieces, work)
    restore_gil(state)
