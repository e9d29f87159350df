"""Runs an elementwise loop over any number of tensors, as one job."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pystate cimport PyThreadState
from libc.math cimport isinf, isnan
from libc.string cimport memset

from fastdl._core.arrays cimport (
    as_floats,
    check_dtype,
    check_shape,
    is_native_float,
    precision_of,
    real_array,
    writable_floats,
)
from fastdl._core.loops cimport (
    FDL_FLOAT32,
    advance,
    ceil_div,
    fdl_isa,
    fdl_tile,
    fdl_tile_loops_of,
    itemsize_of,
    round_up,
)
from fastdl._core.runtime cimport isa, parallel, release_gil, restore_gil, threads
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM, fdl_norm, fdl_optim_loops_of
from fastdl.optim._tiling cimport locate_tiles, plan_tiles

import numpy as np

cnp.import_array()


cdef extern from * nogil:
    """
    /* Too large for the stack of a thread that was given a small one. */
    static _Thread_local double tile_buffers[FDL_OPERANDS][FDL_TILE_BYTES / sizeof(double)];
    #define tile_buffer(operand) ((char *)tile_buffers[operand])
    """
    char* tile_buffer(int operand)


cdef enum:
    # About a microsecond of work: a chunk's own cost is lost in it, and so is waiting for one.
    MIN_CHUNK = 8192
    # Bounds the partial norms, which live on the stack.
    MAX_CHUNKS = 256
    # Tensors start at multiples of this, so that chunks cut them only into whole vectors.
    GRAIN = 64


cdef struct Job:
    Tensor* tensors
    size_t count, chunk_size, chunks, traffic
    const fdl_isa* loops
    int formula
    Measure* measures  # One per chunk; NULL to update.
    unsigned char* order  # The chunk at each place of the pool's list. NULL for their own order.


cdef ndarray readable_floats(object value, str name, ndarray param):
    """The array itself where the loops can read it, or else a copy in the parameter's dtype."""
    cdef ndarray array = real_array(value, name)
    if is_native_float(array):
        return array
    with np.errstate(over="ignore"):
        return array.astype(param.dtype)


cdef ndarray checked_state(object value, str name, ndarray param):
    cdef ndarray array = writable_floats(value, name)
    check_shape(array, name, param, "param")
    check_dtype(array, name, param, "param")
    return array


cdef int describe(Tensor* tensor, PyObject** arrays) except -1:
    """Points a tensor at checked arrays of one shape. Call `forget` when done with it."""
    cdef ndarray param = <ndarray>arrays[FDL_PARAM]
    cdef Tiling tiling
    cdef bint packed
    cdef int operand
    tensor.size = cnp.PyArray_SIZE(param)
    tensor.precision = precision_of(param)
    tensor.grad_precision = precision_of(<ndarray>arrays[FDL_GRAD])
    tensor.tiling = NULL
    packed = tensor.precision == tensor.grad_precision
    for operand in range(FDL_OPERANDS):
        tensor.data[operand] = NULL
        if arrays[operand]:
            tensor.data[operand] = (<ndarray>arrays[operand]).data
            packed &= cnp.PyArray_IS_C_CONTIGUOUS(<ndarray>arrays[operand])
    if not packed and tensor.size and plan_tiles(&tiling, arrays):
        tensor.tiling = <Tiling*>PyMem_Malloc(sizeof(Tiling))
        if not tensor.tiling:
            raise MemoryError
        tensor.tiling[0] = tiling
        tensor.size = tiling.count * tiling.rows * tiling.columns
    return 0


cdef void forget(Tensor* tensors, size_t count) noexcept:
    cdef size_t k
    for k in range(count):
        if tensors[k].tiling:
            PyMem_Free(tensors[k].tiling)
            tensors[k].tiling = NULL


cdef inline void absorb(Measure* total, Measure part) noexcept nogil:
    cdef double ratio
    total.float32_peak = max(total.float32_peak, part.float32_peak)
    if part.peak > total.peak or isnan(part.peak):
        total.peak, part.peak = part.peak, total.peak
        total.squares, part.squares = part.squares, total.squares
    if part.peak != 0 and not isinf(total.peak):
        ratio = part.peak / total.peak
        total.squares += part.squares * ratio * ratio


cdef inline void run_packed(
    const Job* job, const Tensor* tensor, char** data, size_t size, Measure* total
) noexcept nogil:
    cdef fdl_norm norm
    if not total:
        fdl_optim_loops_of(job.loops, tensor.precision).update[job.formula](&tensor.scalars, data, size)
        return
    norm = fdl_optim_loops_of(job.loops, tensor.precision).norm(data[FDL_GRAD], size)
    absorb(
        total, Measure(norm.peak, norm.squares, norm.peak if tensor.precision == FDL_FLOAT32 else 0)
    )


cdef inline bint usable_in_place(const fdl_tile* tile, Py_ssize_t itemsize) noexcept nogil:
    """Whether a tile's rows are packed, and either adjoin or are long enough for a call each."""
    return tile.column_stride == itemsize and (
        tile.columns >= GRAIN or tile.row_stride == <Py_ssize_t>tile.columns * itemsize
    )


cdef void run_tile(
    const Job* job, const Tensor* tensor, size_t index, Measure* total
) noexcept nogil:
    """Works on packed copies of the operands that the loops cannot use in place."""
    cdef fdl_tile tiles[<int>FDL_OPERANDS]
    cdef char* data[<int>FDL_OPERANDS]
    cdef Py_ssize_t row_strides[<int>FDL_OPERANDS]
    cdef bint copied[<int>FDL_OPERANDS]
    cdef fdl_tile* tile
    locate_tiles(tensor.tiling, index, <const char**>tensor.data, tiles)
    cdef size_t rows = tiles[0].rows, columns = tiles[0].columns, row
    cdef Py_ssize_t itemsize = itemsize_of(tensor.precision), row_bytes = columns * itemsize
    cdef bint one_run = True
    cdef int operand, precision
    for operand in range(FDL_OPERANDS):
        data[operand], row_strides[operand], copied[operand] = NULL, 0, False
        if not tensor.data[operand] or (total and operand != FDL_GRAD):
            continue
        tile = &tiles[operand]
        precision = tensor.grad_precision if operand == FDL_GRAD else tensor.precision
        copied[operand] = precision != tensor.precision or not usable_in_place(tile, itemsize)
        if copied[operand]:
            data[operand], row_strides[operand] = tile_buffer(operand), row_bytes
            fdl_tile_loops_of(job.loops, tensor.precision).pack[precision](data[operand], tile)
        else:
            data[operand], row_strides[operand] = tile.data, tile.row_stride
        one_run &= row_strides[operand] == row_bytes

    if one_run:
        rows, columns = 1, rows * columns
    for row in range(rows):
        for operand in range(FDL_OPERANDS):
            data[operand] = advance(data[operand], row_strides[operand] if row else 0)
        run_packed(job, tensor, data, columns, total)
    for operand in range(FDL_OPERANDS):
        if copied[operand] and operand != FDL_GRAD:
            fdl_tile_loops_of(job.loops, tensor.precision).unpack(tile_buffer(operand), &tiles[operand])


cdef inline void run_range(
    const Job* job, const Tensor* tensor, size_t begin, size_t end, Measure* total
) noexcept nogil:
    cdef char* data[<int>FDL_OPERANDS]
    cdef size_t tile_size, index, offset = begin * itemsize_of(tensor.precision)
    cdef int operand
    if tensor.tiling:  # A tile belongs to the range that it starts in.
        tile_size = tensor.tiling.rows * tensor.tiling.columns
        for index in range(ceil_div(begin, tile_size), ceil_div(end, tile_size)):
            run_tile(job, tensor, index, total)
        return
    for operand in range(FDL_OPERANDS):
        data[operand] = advance(tensor.data[operand], offset)
    run_packed(job, tensor, data, end - begin, total)


cdef size_t tensor_at(const Job* job, size_t position) noexcept nogil:
    cdef size_t low = 0, high = job.count, middle
    while high - low > 1:
        middle = (low + high) // 2
        if job.tensors[middle].start <= position:
            low = middle
        else:
            high = middle
    return low


cdef void run_chunk(void* context, size_t place) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef size_t chunk = job.order[place] if job.order else place
    cdef size_t begin = chunk * job.chunk_size, end = begin + job.chunk_size, first, last, k
    cdef Measure total = Measure(0, 0, 0)
    cdef const Tensor* tensor
    for k in range(tensor_at(job, begin), job.count):
        tensor = &job.tensors[k]
        if tensor.start >= end:
            break
        first = max(begin, tensor.start) - tensor.start
        last = min(end - tensor.start, tensor.size)
        if first < last:
            run_range(job, tensor, first, last, &total if job.measures else NULL)
    if job.measures:
        job.measures[chunk] = total


cdef void plan(Job* job) noexcept:
    """Chunks depend on the tensors alone, so a norm is the same on any number of threads."""
    cdef size_t position = 0, passes, k
    cdef Tensor* tensor
    cdef int operand
    job.traffic = 0
    for k in range(job.count):
        tensor = &job.tensors[k]
        tensor.start = position
        position += round_up(tensor.size, GRAIN)
        passes = 1
        for operand in range(0 if job.measures else <int>FDL_OPERANDS):
            passes += 2 * (operand != FDL_GRAD and tensor.data[operand] != NULL)
        job.traffic += passes * tensor.size * itemsize_of(tensor.precision)
    job.chunk_size = max(<size_t>MIN_CHUNK, round_up(ceil_div(position, MAX_CHUNKS), GRAIN))
    job.chunks = ceil_div(position, job.chunk_size)


cdef void deal(Job* job, size_t shares) noexcept:
    """Orders the chunks so that the nth thread gets the nth share of every large tensor.

    That is the share which it wrote as a gradient, and which it will next read as weights.
    """
    cdef unsigned char share_of[MAX_CHUNKS]
    cdef size_t places[MAX_CHUNKS + 1]
    cdef size_t chunk, share, middle, k = 0
    cdef const Tensor* tensor
    memset(places, 0, (shares + 1) * sizeof(size_t))
    for chunk in range(job.chunks):
        middle = chunk * job.chunk_size + job.chunk_size // 2
        while k + 1 < job.count and job.tensors[k + 1].start <= middle:
            k += 1
        tensor, share = &job.tensors[k], 0
        if tensor.size >= shares * job.chunk_size:
            share = min((middle - tensor.start) * shares // tensor.size, shares - 1)
        share_of[chunk] = share
        places[share + 1] += 1
    for share in range(shares):
        places[share + 1] += places[share]
    for chunk in range(job.chunks):
        job.order[places[share_of[chunk]]] = chunk
        places[share_of[chunk]] += 1


cdef void run(Job* job) noexcept:
    cdef unsigned char order[MAX_CHUNKS]
    cdef PyThreadState* state
    cdef size_t shares = threads()
    plan(job)
    if job.count > 1 and job.chunks > shares > 1:
        job.order = order
        deal(job, shares)
    state = release_gil(job.traffic)
    # Measuring ends where updating begins, with those gradients still in cache.
    parallel(run_chunk, job, job.chunks, job.traffic, job.measures != NULL)
    restore_gil(state)


cdef Measure measure(Tensor* tensors, size_t count) noexcept:
    cdef Measure measures[MAX_CHUNKS]
    cdef Measure total = Measure(0, 0, 0)
    cdef Job job = Job(tensors, count, 0, 0, 0, isa(), 0, &measures[0], NULL)
    cdef size_t chunk
    run(&job)
    for chunk in range(job.chunks):
        absorb(&total, measures[chunk])
    return total


cdef void update(Tensor* tensors, size_t count, int formula) noexcept:
    cdef Job job = Job(tensors, count, 0, 0, 0, isa(), formula, NULL, NULL)
    run(&job)


def sum_of_squares(arrays):
    cdef PyObject* operands[<int>FDL_OPERANDS]
    cdef Tensor tensor
    cdef Measure found
    cdef double total = 0
    memset(operands, 0, sizeof(operands))
    for value in arrays:
        array = as_floats(value, "an array")
        operands[<int>FDL_PARAM] = operands[<int>FDL_GRAD] = <PyObject*>array
        describe(&tensor, operands)
        found = measure(&tensor, 1)
        forget(&tensor, 1)
        total += found.peak * found.peak * found.squares
    return total


def plan_chunks(size_t size):
    """The size and the number of the chunks for a tensor, which need not fit in memory."""
    cdef Tensor tensor
    cdef Job job = Job(&tensor, 1, 0, 0, 0, isa(), 0, NULL, NULL)
    memset(&tensor, 0, sizeof(Tensor))
    tensor.size = size
    plan(&job)
    return job.chunk_size, job.chunks
