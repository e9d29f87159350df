"""Runs a BatchNorm pass over packed arrays, group by group and part by part."""

from cpython.pystate cimport PyThreadState
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from fastdl._core.loops cimport (
    CACHE_LINE,
    FDL_FLOAT64,
    advance,
    fdl_tile,
    fdl_tile_loops_of,
    itemsize_of,
    round_up,
)
from fastdl._core.outputs cimport should_stream
from fastdl._core.runtime cimport isa, parallel, release_gil, restore_gil, threads
from fastdl.norm._loops cimport (
    FDL_COEFFICIENTS,
    FDL_OUT_OF_RANGE,
    FDL_SUM_AGAIN,
    fdl_batchnorm_loops_of,
    fdl_block,
    fdl_feature_loops_of,
    fdl_group,
    fdl_verdict,
)
from fastdl.norm._partition cimport partition


cdef extern from "<fenv.h>" nogil:
    int FE_UNDERFLOW
    int feclearexcept(int)
    int fetestexcept(int)

cdef extern from * nogil:
    """
    #define raise_flag(flag) __atomic_store_n(flag, 1, __ATOMIC_RELAXED)
    """
    void raise_flag(bint* flag)  # Several threads may raise the same one.


cdef enum:
    # A zoom and two better pivots are the most that finite data needs.
    MAX_ATTEMPTS = 4


cdef struct Group:
    Job* job
    fdl_group loop
    size_t first
    bint underflowed


cdef fdl_block block_of(const Group* group, size_t part) noexcept nogil:
    cdef const Job* job = group.job
    cdef size_t row = part // job.plan.parts_per_run * job.plan.part_rows
    cdef size_t position = part % job.plan.parts_per_run * job.plan.part_length
    cdef size_t offset = (row * job.features + group.first) * job.run + position
    offset *= itemsize_of(job.precision)
    return fdl_block(
        job.x + offset,
        advance(job.dy, offset),
        advance(job.out, offset),
        min(job.plan.part_rows, job.rows - row),
        min(job.plan.part_length, job.run - position),
    )


cdef void sum_part(void* context, size_t part) noexcept nogil:
    cdef Group* group = <Group*>context
    cdef fdl_block block = block_of(group, part)
    cdef size_t offset = part * 2 * group.loop.features
    # The hardware's flag tells a constant feature from one whose squares vanish, at no cost.
    if fetestexcept(FE_UNDERFLOW):
        feclearexcept(FE_UNDERFLOW)
    fdl_batchnorm_loops_of(group.job.loops, group.job.precision).sums(
        &group.loop, &block, group.loop.sum + offset, group.loop.dot + offset
    )
    if fetestexcept(FE_UNDERFLOW):
        raise_flag(&group.underflowed)


cdef void write_part(void* context, size_t part) noexcept nogil:
    cdef const Group* group = <const Group*>context
    cdef fdl_block block = block_of(group, part)
    fdl_batchnorm_loops_of(group.job.loops, group.job.precision).apply(&group.loop, &block)


cdef inline size_t array_bytes(const Job* job, size_t features) noexcept nogil:
    return job.rows * features * job.run * itemsize_of(job.precision)


cdef inline size_t inputs(const Job* job) noexcept nogil:
    return 2 if job.dy else 1


cdef void take_sums(Group* group) noexcept nogil:
    cdef const Job* job = group.job
    cdef size_t features = group.loop.features
    parallel(sum_part, group, job.plan.parts, array_bytes(job, features) * inputs(job), True)
    fdl_feature_loops_of(job.loops, job.precision).merge(group.loop.sum, 2 * features, job.plan.parts)


cdef void take_statistics(Group* group) noexcept nogil:
    cdef Job* job = group.job
    cdef fdl_verdict verdict
    fdl_feature_loops_of(job.loops, job.precision).guess_pivots(
        &group.loop, block_of(group, 0).x, job.plan.offsets, job.plan.samples
    )
    for _ in range(MAX_ATTEMPTS):
        take_sums(group)
        verdict = fdl_feature_loops_of(job.loops, job.precision).settle(&group.loop, group.underflowed)
        if verdict == FDL_OUT_OF_RANGE:
            raise_flag(&job.out_of_range)
        if verdict != FDL_SUM_AGAIN:
            return


cdef void read_vector(const Group* group, int row, double* values) noexcept nogil:
    cdef Vector vector = group.job.given[row]
    cdef fdl_tile tile = fdl_tile(vector.data, 0, vector.stride, 1, group.loop.features)
    cdef size_t k
    if vector.data:
        tile.data += <Py_ssize_t>group.first * vector.stride
        fdl_tile_loops_of(group.job.loops, FDL_FLOAT64).pack[vector.precision](<char*>values, &tile)
    else:
        for k in range(tile.columns):
            values[k] = row == GAMMA


cdef void write_vector(const Group* group, Vector vector, double* values) noexcept nogil:
    cdef fdl_tile tile = fdl_tile(<char*>values, 0, sizeof(double), 1, group.loop.features)
    fdl_tile_loops_of(group.job.loops, vector.precision).pack[<int>FDL_FLOAT64](
        vector.data + group.first * itemsize_of(vector.precision), &tile
    )


cdef inline char* carve(char** memory, size_t size) noexcept nogil:
    """Takes `size` bytes, followed by a line of zeros for vector loads to run into."""
    cdef char* start = memory[0]
    memset(start + size, 0, CACHE_LINE)
    memory[0] += round_up(size, CACHE_LINE) + CACHE_LINE
    return start


cdef void* furnish(Group* group) noexcept nogil:
    """Gives the group its arrays, and returns the memory to free."""
    cdef const Job* job = group.job
    cdef fdl_group* loop = &group.loop
    cdef size_t features = loop.features, itemsize = itemsize_of(job.precision)
    cdef size_t columns = features * job.run * loop.fold if job.run * loop.fold > 1 else 0
    cdef size_t doubles = (TABLE_ROWS + 2 * job.plan.parts) * features
    cdef void* block = malloc(
        doubles * sizeof(double)
        + FDL_COEFFICIENTS * ((features + columns) * itemsize + 4 * CACHE_LINE)
        + CACHE_LINE
    )
    cdef char* memory = <char*>round_up(<size_t>block, CACHE_LINE)
    cdef double* table[<int>TABLE_ROWS]
    cdef int k
    if not block:
        return NULL
    for k in range(FDL_COEFFICIENTS):
        loop.by_feature[k] = carve(&memory, features * itemsize)
        loop.by_column[k] = carve(&memory, columns * itemsize) if columns else loop.by_feature[k]
    for k in range(TABLE_ROWS):
        table[k] = <double*>memory + k * features
        if job.table:
            table[k] = job.table + k * job.features + group.first
        if job.direction == FORWARD_FROZEN or (job.direction == FORWARD and k >= GAMMA):
            read_vector(group, k, table[k])
    loop.mean, loop.var, loop.residual = table[<int>MEAN], table[<int>VAR], table[<int>RESIDUAL]
    loop.gamma, loop.beta = table[<int>GAMMA], table[<int>BETA]
    loop.sum = <double*>memory + TABLE_ROWS * features
    loop.dot = loop.sum + features
    return block


cdef void run_group(void* context, size_t index) noexcept nogil:
    cdef Job* job = <Job*>context
    cdef Group group
    cdef fdl_group* loop = &group.loop
    cdef void* memory
    group.job, group.first, group.underflowed = job, index * job.plan.group_features, False
    loop.features = min(job.plan.group_features, job.features - group.first)
    loop.run, loop.fold, loop.row_stride = job.run, job.plan.fold, job.features * job.run
    loop.count, loop.eps, loop.relu = job.rows * job.run, job.eps, job.relu
    loop.streaming = job.out != job.x and job.out != job.dy and should_stream(
        array_bytes(job, job.features) * (inputs(job) + 1)
    )
    memory = furnish(&group)
    if not memory:
        raise_flag(&job.out_of_memory)
        return
    if job.direction == FORWARD:
        take_statistics(&group)
    if job.out:
        fdl_feature_loops_of(job.loops, job.precision).prepare_forward(loop)
        if job.dy:
            take_sums(&group)
            fdl_feature_loops_of(job.loops, job.precision).prepare_backward(
                loop, job.direction == BACKWARD_FROZEN
            )
            write_vector(&group, job.dgamma, loop.dot)
            write_vector(&group, job.dbeta, loop.sum)
        parallel(
            write_part,
            &group,
            job.plan.parts,
            array_bytes(job, loop.features) * (inputs(job) + 1),
            False,
        )
    free(memory)


cdef int normalize(Job* job) except -1:
    """Runs a job whose arrays are not empty."""
    cdef size_t traffic = array_bytes(job, job.features) * (2 * inputs(job) + 1)
    cdef PyThreadState* state
    cdef bint by_parts
    if job.features == 1:
        job.rows, job.run = job.rows * job.run, 1
    job.loops, job.out_of_memory, job.out_of_range = isa(), False, False
    job.plan = partition(
        job.rows, job.features, job.run, itemsize_of(job.precision), job.direction != FORWARD_FROZEN
    )
    # Threads share out whole groups where there are enough, or else the parts of each in turn.
    by_parts = job.plan.parts > 1 and job.plan.groups < 4 * <size_t>threads()
    state = release_gil(traffic)
    parallel(run_group, job, job.plan.groups, 0 if by_parts else traffic, False)
    restore_gil(state)
    if job.out_of_memory:
        raise MemoryError
    if job.out_of_range:
        raise FloatingPointError("x is finite, but its variance is beyond float64; rescale it")
    return 0
