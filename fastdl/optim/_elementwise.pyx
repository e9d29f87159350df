"""Runs an elementwise loop over any number of tensors, as one job."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free
from cpython.pystate cimport PyThreadState
from libc.math cimport isinf, isnan
from libc.string cimport memset

from fastdl._core.arrays cimport as_floats
from fastdl._core.loops cimport (
    FDL_FLOAT32,
    advance,
    ceil_div,
    fdl_isa,
    fdl_tile,
    fdl_tile_loops,
    fdl_tile_loops_of,
    round_up,
)
from fastdl._core.runtime cimport isa, parallel, release_gil, restore_gil, threads
from fastdl._core.views cimport describe_array, is_c_contiguous, value_count
from fastdl.optim._loops cimport FDL_GRAD, FDL_PARAM, fdl_norm, fdl_optim_loops, fdl_optim_loops_of
from fastdl.optim._tiling cimport locate_tiles, plan_tiles

cnp.import_array()


cdef extern from * nogil:
    """
    /* Too large for the stack of a thread that was given a small one. */
    static _Thread_local double tile_buffers[FDL_OPERANDS][FDL_TILE_BYTES / sizeof(double)];
    #define tile_buffer(operand) ((char *)tile_buffers[operand])
    """
    char* tile_buffer(int operand)


cdef enum:
    # In values. It is about a microsecond of work: long enough to hide the cost of starting a
    # chunk, and short enough that waiting for the last one costs little.
    MIN_CHUNK = 8192
    # Limits the chunks' partial norms, which are kept on the stack.
    MAX_CHUNKS = 256
    # Tensors and chunks start at multiples of this many values, so chunks hold whole vectors.
    GRAIN = 64


# One pass over all tensors. With `norms` it computes the gradients' norm, and otherwise it updates.
cdef struct ElementwiseJob:
    Tensor* tensors
    size_t count
    const fdl_isa* loops
    int formula
    GradientNorm* norms  # One for each chunk.
    size_t chunk_size, chunks
    size_t traffic  # The bytes that the pass reads and writes.
    unsigned char* order  # The order in which the pool gets the chunks. NULL means ascending.


cdef inline int arithmetic_precision(const Tensor* tensor) noexcept nogil:
    return tensor.operands[<int>FDL_PARAM].precision


cdef inline Py_ssize_t arithmetic_itemsize(const Tensor* tensor) noexcept nogil:
    return tensor.operands[<int>FDL_PARAM].itemsize


cdef inline bint all_c_contiguous_in_one_precision(const Tensor* tensor) noexcept:
    cdef const View* view
    cdef int operand
    for operand in range(FDL_OPERANDS):
        view = &tensor.operands[operand]
        if view.data and not (
            view.precision == arithmetic_precision(tensor) and is_c_contiguous(view)
        ):
            return False
    return True


cdef int plan_traversal(Tensor* tensor) except -1:
    """Sets the tensor's `size` and `tiling` from its operands. Call `free_tilings` afterwards."""
    tensor.size = value_count(&tensor.operands[<int>FDL_PARAM])
    tensor.tiling = NULL
    if not tensor.size or all_c_contiguous_in_one_precision(tensor):
        return 0
    plan_tiles(tensor.operands, &tensor.tiling)
    if tensor.tiling:
        tensor.size = tensor.tiling.count * tensor.tiling.rows * tensor.tiling.columns
    return 0


cdef void free_tilings(Tensor* tensors, size_t count) noexcept:
    cdef size_t k
    for k in range(count):
        if tensors[k].tiling:
            PyMem_Free(tensors[k].tiling)
            tensors[k].tiling = NULL


cdef inline void add_to_norm(GradientNorm* total, GradientNorm part) noexcept nogil:
    """Merges two norms, by rescaling the squares of the one with the smaller peak."""
    cdef double ratio
    total.float32_peak = max(total.float32_peak, part.float32_peak)
    if part.peak > total.peak or isnan(part.peak):
        total.peak, part.peak = part.peak, total.peak
        total.squares, part.squares = part.squares, total.squares
    if part.peak != 0 and not isinf(total.peak):
        ratio = part.peak / total.peak
        total.squares += part.squares * ratio * ratio


# Each of the next three functions adds to `norm` if that is given, or else updates the tensor.

cdef inline void run_contiguous(
    const ElementwiseJob* job, const Tensor* tensor, char** data, size_t size, GradientNorm* norm
) noexcept nogil:
    cdef int precision = arithmetic_precision(tensor)
    cdef const fdl_optim_loops* loops = fdl_optim_loops_of(job.loops, precision)
    if not norm:
        loops.update[job.formula](&tensor.scalars, data, size)
        return
    cdef fdl_norm part = loops.norm(data[FDL_GRAD], size)
    cdef double float32_peak = part.peak if precision == FDL_FLOAT32 else 0
    add_to_norm(norm, GradientNorm(part.peak, part.squares, float32_peak))


cdef void run_tile(
    const ElementwiseJob* job, const Tensor* tensor, size_t index, GradientNorm* norm
) noexcept nogil:
    """Works on contiguous copies of those operands that the loops cannot use in place."""
    cdef int precision = arithmetic_precision(tensor), stored_precision, operand
    cdef const fdl_tile_loops* copy_loops = fdl_tile_loops_of(job.loops, precision)
    cdef fdl_tile tiles[<int>FDL_OPERANDS]
    cdef char* data[<int>FDL_OPERANDS]
    cdef Py_ssize_t row_strides[<int>FDL_OPERANDS]
    cdef bint copied[<int>FDL_OPERANDS]
    cdef fdl_tile* tile
    locate_tiles(tensor.tiling, index, tensor.operands, tiles)
    cdef size_t rows = tiles[0].rows, columns = tiles[0].columns, row
    cdef Py_ssize_t itemsize = arithmetic_itemsize(tensor), row_bytes = columns * itemsize
    cdef bint rows_adjoin = True

    for operand in range(FDL_OPERANDS):
        tile = &tiles[operand]
        data[operand] = NULL
        row_strides[operand] = 0
        copied[operand] = False
        if not tile.data or (norm and operand != FDL_GRAD):
            continue
        stored_precision = tensor.operands[operand].precision
        if stored_precision == precision and usable_in_place(tile, itemsize):
            data[operand] = tile.data
            row_strides[operand] = tile.row_stride
        else:
            copied[operand] = True
            data[operand] = tile_buffer(operand)
            row_strides[operand] = row_bytes
            copy_loops.pack[stored_precision](data[operand], tile)
        rows_adjoin &= row_strides[operand] == row_bytes

    if rows_adjoin:
        columns *= rows
        rows = 1
    for row in range(rows):
        if row:
            for operand in range(FDL_OPERANDS):
                data[operand] = advance(data[operand], row_strides[operand])
        run_contiguous(job, tensor, data, columns, norm)

    for operand in range(FDL_OPERANDS):
        if copied[operand] and operand != FDL_GRAD:
            copy_loops.unpack(tile_buffer(operand), &tiles[operand])


cdef inline void run_range(
    const ElementwiseJob* job, const Tensor* tensor, size_t begin, size_t end, GradientNorm* norm
) noexcept nogil:
    cdef char* data[<int>FDL_OPERANDS]
    cdef const View* view
    cdef size_t tile_size, index
    cdef int operand
    if tensor.tiling:  # A tile belongs to the range in which it starts.
        tile_size = tensor.tiling.rows * tensor.tiling.columns
        for index in range(ceil_div(begin, tile_size), ceil_div(end, tile_size)):
            run_tile(job, tensor, index, norm)
        return
    for operand in range(FDL_OPERANDS):
        view = &tensor.operands[operand]
        data[operand] = view.data + begin * view.itemsize if view.data else NULL
    run_contiguous(job, tensor, data, end - begin, norm)


cdef inline bint usable_in_place(const fdl_tile* tile, Py_ssize_t itemsize) noexcept nogil:
    """Whether the rows are contiguous, and either adjoin or are long enough for a call each."""
    return tile.column_stride == itemsize and (
        tile.columns >= GRAIN or tile.row_stride == <Py_ssize_t>tile.columns * itemsize
    )


cdef size_t tensor_at(const ElementwiseJob* job, size_t position) noexcept nogil:
    """The index of the last tensor that starts at or before `position`."""
    cdef size_t low = 0, high = job.count, middle
    while high - low > 1:
        middle = (low + high) // 2
        if job.tensors[middle].start <= position:
            low = middle
        else:
            high = middle
    return low


cdef void run_chunk(void* context, size_t place) noexcept nogil:
    cdef const ElementwiseJob* job = <const ElementwiseJob*>context
    cdef size_t chunk = job.order[place] if job.order else place
    cdef size_t begin = chunk * job.chunk_size, end = begin + job.chunk_size, first, last, k
    cdef GradientNorm norm = GradientNorm(0, 0, 0)
    cdef const Tensor* tensor
    for k in range(tensor_at(job, begin), job.count):
        tensor = &job.tensors[k]
        if tensor.start >= end:
            break
        first = max(begin, tensor.start) - tensor.start
        last = min(end - tensor.start, tensor.size)
        if first < last:
            run_range(job, tensor, first, last, &norm if job.norms else NULL)
    if job.norms:
        job.norms[chunk] = norm


cdef inline size_t traffic_of(const ElementwiseJob* job, const Tensor* tensor) noexcept:
    cdef size_t passes = 1  # The gradient is read.
    cdef int operand
    if not job.norms:
        for operand in range(FDL_OPERANDS):
            if operand != FDL_GRAD and tensor.operands[operand].data:
                passes += 2  # The others are read and written.
    return passes * tensor.size * arithmetic_itemsize(tensor)


cdef void cut_into_chunks(ElementwiseJob* job) noexcept:
    """Chunks depend on the tensors alone, so a norm is the same on any number of threads."""
    cdef size_t position = 0, k
    cdef Tensor* tensor
    job.traffic = 0
    for k in range(job.count):
        tensor = &job.tensors[k]
        tensor.start = position
        position += round_up(tensor.size, GRAIN)
        job.traffic += traffic_of(job, tensor)
    job.chunk_size = max(<size_t>MIN_CHUNK, round_up(ceil_div(position, MAX_CHUNKS), GRAIN))
    job.chunks = ceil_div(position, job.chunk_size)


cdef void order_chunks_by_thread(ElementwiseJob* job, size_t thread_count) noexcept:
    """Orders the chunks so that the nth thread gets the nth part of every large tensor.

    That thread wrote that part of the gradient, and will next read that part of the weights, so
    both stay in its cache. This is a counting sort of the chunks by thread.
    """
    cdef unsigned char thread_of[MAX_CHUNKS]
    cdef size_t next_place[MAX_CHUNKS + 1]
    cdef size_t chunk, thread, middle, k = 0
    cdef const Tensor* tensor
    memset(next_place, 0, (thread_count + 1) * sizeof(size_t))
    for chunk in range(job.chunks):
        middle = chunk * job.chunk_size + job.chunk_size // 2
        while k + 1 < job.count and job.tensors[k + 1].start <= middle:
            k += 1
        tensor = &job.tensors[k]
        thread = 0
        if tensor.size >= thread_count * job.chunk_size:
            thread = min((middle - tensor.start) * thread_count // tensor.size, thread_count - 1)
        thread_of[chunk] = thread
        next_place[thread + 1] += 1
    for thread in range(thread_count):
        next_place[thread + 1] += next_place[thread]
    for chunk in range(job.chunks):
        job.order[next_place[thread_of[chunk]]] = chunk
        next_place[thread_of[chunk]] += 1


cdef inline ElementwiseJob new_job(Tensor* tensors, size_t count) noexcept:
    return ElementwiseJob(
        tensors=tensors, count=count, loops=isa(), formula=0, norms=NULL, chunk_size=0, chunks=0,
        traffic=0, order=NULL,
    )


cdef void run_job(ElementwiseJob* job) noexcept:
    cdef unsigned char order[MAX_CHUNKS]
    cdef size_t thread_count = threads()
    cut_into_chunks(job)
    if job.count > 1 and job.chunks > thread_count > 1:
        job.order = order
        order_chunks_by_thread(job, thread_count)
    cdef PyThreadState* state = release_gil(job.traffic)
    # The norm's pass runs backwards, so that the update starts on gradients that are in cache.
    parallel(run_chunk, job, job.chunks, job.traffic, backwards=job.norms != NULL)
    restore_gil(state)


cdef GradientNorm gradient_norm(Tensor* tensors, size_t count) noexcept:
    cdef GradientNorm norms[MAX_CHUNKS]
    cdef GradientNorm total = GradientNorm(0, 0, 0)
    cdef ElementwiseJob job = new_job(tensors, count)
    cdef size_t chunk
    job.norms = norms
    run_job(&job)
    for chunk in range(job.chunks):
        add_to_norm(&total, norms[chunk])
    return total


cdef void apply_formula(Tensor* tensors, size_t count, int formula) noexcept:
    """Updates the parameters and their state, with the scalars that each tensor holds."""
    cdef ElementwiseJob job = new_job(tensors, count)
    job.formula = formula
    run_job(&job)


def sum_of_squares(arrays):
    """The sum of the squares of all values in a sequence of arrays."""
    cdef Tensor tensor
    cdef GradientNorm norm
    cdef double total = 0
    cdef int operand
    for operand in range(FDL_OPERANDS):
        tensor.operands[operand].data = NULL
    for value in arrays:
        array = as_floats(value, "an array")
        tensor.operands[<int>FDL_PARAM] = describe_array(array)
        tensor.operands[<int>FDL_GRAD] = tensor.operands[<int>FDL_PARAM]
        plan_traversal(&tensor)
        norm = gradient_norm(&tensor, 1)
        free_tilings(&tensor, 1)
        total += norm.peak * norm.peak * norm.squares
    return total


def plan_chunks(size_t size):
    """The size and the number of the chunks for a tensor of `size` values. Tests use it."""
    cdef Tensor tensor
    cdef ElementwiseJob job = new_job(&tensor, 1)
    memset(&tensor, 0, sizeof(Tensor))
    tensor.size = size
    cut_into_chunks(&job)
    return job.chunk_size, job.chunks
