"""Plans and runs a BatchNorm pass over packed arrays.

Features are taken in groups. A group that fits in cache is summed and written by one thread, which
reads it from memory only once. A taller one is cut into parts, whose sums are merged pairwise.
Groups and parts depend on the shape alone, so results do not depend on the number of threads.
"""

from cpython.pystate cimport PyThreadState
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from .loops cimport (
    FDL_COEFFICIENTS,
    FDL_FLOAT64,
    FDL_MAX_COLUMNS,
    FDL_MAX_RUN_FEATURES,
    FDL_SUM_AGAIN,
    FDL_VARIANCE_OVERFLOWS,
    advance,
    ceil_div,
    fdl_block,
    fdl_group,
    fdl_tile,
    fdl_verdict,
    itemsize_of,
    round_up,
)
from .outputs cimport should_stream
from .runtime cimport isa, parallel, release_gil, restore_gil, threads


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
    LINE = 64
    # A zoom and two better pivots are the most that finite data needs.
    MAX_ATTEMPTS = 4

cdef size_t LONG_RUN = 32, GROUP_BYTES = 256 << 10, PART_BYTES = 128 << 10, SMALL_BYTES = 1 << 20
cdef size_t SMALL_PIECE = 256, PIECE_BYTES = 4096, FOLDED_COLUMNS = 128, PART_VALUES = 128
cdef size_t WHOLE_BYTES = 512 << 10


def tune(**k):
    global LONG_RUN, GROUP_BYTES, PART_BYTES, SMALL_BYTES, SMALL_PIECE, PIECE_BYTES, FOLDED_COLUMNS, PART_VALUES, WHOLE_BYTES
    LONG_RUN = k.get("LONG_RUN", LONG_RUN)
    GROUP_BYTES = k.get("GROUP_BYTES", GROUP_BYTES)
    PART_BYTES = k.get("PART_BYTES", PART_BYTES)
    SMALL_BYTES = k.get("SMALL_BYTES", SMALL_BYTES)
    SMALL_PIECE = k.get("SMALL_PIECE", SMALL_PIECE)
    PIECE_BYTES = k.get("PIECE_BYTES", PIECE_BYTES)
    FOLDED_COLUMNS = k.get("FOLDED_COLUMNS", FOLDED_COLUMNS)
    PART_VALUES = k.get("PART_VALUES", PART_VALUES)
    WHOLE_BYTES = k.get("WHOLE_BYTES", WHOLE_BYTES)


cdef inline size_t even_share(size_t total, size_t most, size_t multiple) noexcept:
    """A size near `most` that cuts `total` into nearly equal pieces."""
    return min(total, round_up(ceil_div(total, ceil_div(total, most)), multiple))


cdef void plan_groups(Job* job) noexcept:
    cdef Plan* plan = &job.plan
    cdef size_t run_bytes = job.run * itemsize_of(job.precision)
    cdef size_t feature_bytes = job.rows * run_bytes, total = feature_bytes * job.features
    cdef size_t most = FDL_MAX_RUN_FEATURES if job.run >= LONG_RUN else FDL_MAX_COLUMNS // job.run
    cdef size_t per_line = 16 if job.run < LONG_RUN and most >= 16 else 1
    cdef size_t wanted = max(
        min(GROUP_BYTES, max(total // 4, <size_t>(32 << 10))) // feature_bytes,
        ceil_div(SMALL_PIECE if total <= SMALL_BYTES else PIECE_BYTES, run_bytes),
    )
    wanted = min(round_up(wanted, per_line), most // per_line * per_line)
    plan.group_features = even_share(job.features, wanted, per_line)
    plan.groups = ceil_div(job.features, plan.group_features)


cdef size_t choose_fold(size_t rows, size_t width) noexcept:
    """How many adjoining rows to take as one, so as to fill whole vectors."""
    cdef size_t fold = 1
    while (
        (fold * width < FOLDED_COLUMNS or fold * width % 16)
        and 2 * fold * width <= <size_t>FDL_MAX_COLUMNS
        and 2 * fold * (8 if fold * width < 16 else 64) <= rows
    ):
        fold *= 2
    return fold


cdef void plan_parts(Job* job) noexcept:
    cdef Plan* plan = &job.plan
    cdef size_t itemsize = itemsize_of(job.precision)
    cdef size_t row_bytes = plan.group_features * job.run * itemsize, rows
    plan.fold = 0
    if job.run < LONG_RUN:
        plan.fold = choose_fold(job.rows, job.features * job.run) if plan.groups == 1 else 1
    plan.part_rows, plan.part_length = job.rows, job.run
    if job.rows * row_bytes > WHOLE_BYTES:
        rows = max(PART_BYTES // row_bytes, ceil_div(PART_VALUES, 1 if plan.fold else job.run))
        plan.part_rows = even_share(job.rows, rows, 8 * max(plan.fold, <size_t>1) if rows >= 8 else 1)
        if not plan.fold and row_bytes > 2 * PART_BYTES:
            plan.part_length = even_share(job.run, PART_BYTES // itemsize, 128)
    plan.parts_per_run = ceil_div(job.run, plan.part_length)
    plan.parts = ceil_div(job.rows, plan.part_rows) * plan.parts_per_run


cdef void plan_samples(Job* job) noexcept:
    """Spreads samples by irrational steps, which no period in the data can follow."""
    cdef Plan* plan = &job.plan
    cdef size_t k, row, position
    cdef double down = 0.5, along = 0.5
    plan.samples = min(job.rows * job.run, <size_t>SAMPLES)
    for k in range(plan.samples):
        if plan.samples < SAMPLES:
            row, position = k // job.run, k % job.run
        else:
            row, position = <size_t>(down * job.rows), <size_t>(along * job.run)
            down += 0.6180339887498949 - (down >= 0.3819660112501051)
            along += 0.4142135623730951 - (along >= 0.5857864376269049)
        plan.offsets[k] = row * job.features * job.run + position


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
    group.job.loops.batchnorm[group.job.precision].sums(
        &group.loop, &block, group.loop.sum + offset, group.loop.dot + offset
    )
    if fetestexcept(FE_UNDERFLOW):
        raise_flag(&group.underflowed)


cdef void write_part(void* context, size_t part) noexcept nogil:
    cdef const Group* group = <const Group*>context
    cdef fdl_block block = block_of(group, part)
    group.job.loops.batchnorm[group.job.precision].apply(&group.loop, &block)


cdef inline size_t array_bytes(const Job* job, size_t features) noexcept nogil:
    return job.rows * features * job.run * itemsize_of(job.precision)


cdef inline size_t inputs(const Job* job) noexcept nogil:
    return 2 if job.dy else 1


cdef void take_sums(Group* group) noexcept nogil:
    cdef const Job* job = group.job
    cdef size_t features = group.loop.features
    parallel(sum_part, group, job.plan.parts, array_bytes(job, features) * inputs(job), True)
    job.loops.features[job.precision].merge(group.loop.sum, 2 * features, job.plan.parts)


cdef void take_statistics(Group* group) noexcept nogil:
    cdef Job* job = group.job
    cdef fdl_verdict verdict
    job.loops.features[job.precision].guess_pivots(
        &group.loop, block_of(group, 0).x, job.plan.offsets, job.plan.samples
    )
    for _ in range(MAX_ATTEMPTS):
        take_sums(group)
        verdict = job.loops.features[job.precision].settle(&group.loop, group.underflowed)
        if verdict == FDL_VARIANCE_OVERFLOWS:
            raise_flag(&job.variance_overflows)
        if verdict != FDL_SUM_AGAIN:
            return


cdef void read_vector(const Group* group, int row, double* values) noexcept nogil:
    cdef Vector vector = group.job.given[row]
    cdef fdl_tile tile = fdl_tile(vector.data, 0, vector.stride, 1, group.loop.features)
    cdef size_t k
    if vector.data:
        tile.data += <Py_ssize_t>group.first * vector.stride
        group.job.loops.tile[<int>FDL_FLOAT64].pack[vector.precision](<char*>values, &tile)
    else:
        for k in range(tile.columns):
            values[k] = row == GAMMA


cdef void write_vector(const Group* group, Vector vector, double* values) noexcept nogil:
    cdef fdl_tile tile = fdl_tile(<char*>values, 0, sizeof(double), 1, group.loop.features)
    group.job.loops.tile[vector.precision].pack[<int>FDL_FLOAT64](
        vector.data + group.first * itemsize_of(vector.precision), &tile
    )


cdef inline char* carve(char** memory, size_t size) noexcept nogil:
    """Takes `size` bytes, followed by a line of zeros for vector loads to run into."""
    cdef char* start = memory[0]
    memset(start + size, 0, LINE)
    memory[0] += round_up(size, LINE) + LINE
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
        + FDL_COEFFICIENTS * ((features + columns) * itemsize + 4 * LINE)
        + LINE
    )
    cdef char* memory = <char*>round_up(<size_t>block, LINE)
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
        array_bytes(job, job.features)
    )
    memory = furnish(&group)
    if not memory:
        raise_flag(&job.out_of_memory)
        return
    if job.direction == FORWARD:
        take_statistics(&group)
    if job.out:
        job.loops.features[job.precision].prepare_forward(loop)
        if job.dy:
            take_sums(&group)
            job.loops.features[job.precision].prepare_backward(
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
    job.loops, job.out_of_memory, job.variance_overflows = isa(), False, False
    plan_groups(job)
    plan_parts(job)
    plan_samples(job)
    # Threads share out whole groups where there are enough, or else the parts of each in turn.
    by_parts = job.plan.parts > 1 and job.plan.groups < 4 * <size_t>threads()
    state = release_gil(traffic)
    parallel(run_group, job, job.plan.groups, 0 if by_parts else traffic, False)
    restore_gil(state)
    if job.out_of_memory:
        raise MemoryError
    if job.variance_overflows:
        raise FloatingPointError("x is finite, but its variance exceeds float64; scale it down")
    return 0
