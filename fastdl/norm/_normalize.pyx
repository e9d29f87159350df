"""Runs a BatchNorm pass over packed arrays, group by group and part by part.

src_c/norm/batchnorm.h has the formulas, and `_partition` says what groups and parts are.
"""

from cpython.pystate cimport PyThreadState
from libc.stdint cimport int64_t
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
from fastdl.norm._extreme cimport (
    ExtremeFeatures,
    compute_extreme_outputs,
    list_extreme_features,
    store_extreme_outputs,
    sum_extreme_gradients,
)
from fastdl.norm._fingerprint cimport refuse_changed_x
from fastdl.norm._loops cimport (
    FDL_COEFFICIENTS,
    FDL_OUT_OF_RANGE,
    FDL_SUM_AGAIN,
    fdl_batchnorm_loops,
    fdl_batchnorm_loops_of,
    fdl_block,
    fdl_feature_loops,
    fdl_feature_loops_of,
    fdl_group,
    fdl_statistics_status,
)
from fastdl.norm._partition cimport partition


cdef extern from "<fenv.h>" nogil:
    int FE_OVERFLOW, FE_UNDERFLOW
    int feclearexcept(int)
    int fetestexcept(int)

cdef extern from * nogil:
    """
    #define set_atomically(flag) __atomic_store_n(flag, 1, __ATOMIC_RELAXED)
    #define add_atomically(total, value) __atomic_fetch_add(total, value, __ATOMIC_RELAXED)
    """
    void set_atomically(bint* flag)
    void add_atomically(uint32_t* total, uint32_t value)


cdef enum:
    # Finite data needs at most one new prescale and two new pivots after the first attempt.
    MAX_ATTEMPTS = 4


cdef struct Group:
    BatchNormJob* job
    size_t first_feature
    fdl_group data  # What the C loops see.
    const fdl_batchnorm_loops* passes
    const fdl_feature_loops* feature_math
    # Whether the sums underflowed in the forward direction, or overflowed in the backward one.
    bint sums_left_range
    ExtremeFeatures extreme


cdef int normalize(BatchNormJob* job) except -1:
    """Runs a job whose arrays are not empty."""
    cdef bint two_passes = job.dy != NULL or not job.frozen
    if job.features == 1:
        job.rows *= job.run
        job.run = 1
    job.isa = isa()
    job.plan = partition(job.rows, job.features, job.run, itemsize_of(job.precision), two_passes)
    if job.overwrites_gradients and job.takes_checksum and job.plan.groups > 1:
        return run_with_staged_gradients(job)
    return run_groups(job)


cdef int run_groups(BatchNormJob* job) except -1:
    cdef size_t traffic = array_bytes(job, job.features) * (2 * input_count(job) + 1)
    # With enough groups, each thread takes whole groups. Otherwise the groups run one after
    # another, and the threads share the parts of each.
    cdef bint by_parts = job.plan.parts > 1 and job.plan.groups < 4 * <size_t>threads()
    cdef PyThreadState* state = release_gil(traffic)
    parallel(run_group, job, job.plan.groups, 0 if by_parts else traffic, False)
    restore_gil(state)
    if job.out_of_memory:
        raise MemoryError
    if job.out_of_range:
        raise FloatingPointError("x is finite, but its variance is beyond float64; rescale it")
    if x_has_changed(job):
        refuse_changed_x()
    return 0


cdef int run_with_staged_gradients(BatchNormJob* job) except -1:
    """Holds dgamma and dbeta back until the last group has added to the checksum."""
    cdef Vector dgamma = job.dgamma, dbeta = job.dbeta
    cdef double* staged = <double*>malloc(2 * job.features * sizeof(double))
    if not staged:
        raise MemoryError
    job.dgamma = Vector(<char*>staged, sizeof(double), FDL_FLOAT64)
    job.dbeta = Vector(<char*>(staged + job.features), sizeof(double), FDL_FLOAT64)
    try:
        run_groups(job)
        write_vector(job, dgamma, 0, job.features, staged)
        write_vector(job, dbeta, 0, job.features, staged + job.features)
    finally:
        free(staged)
    return 0


cdef inline bint x_has_changed(const BatchNormJob* job) noexcept nogil:
    return job.dy != NULL and job.takes_checksum and job.checksum != job.expected_checksum


cdef inline size_t array_bytes(const BatchNormJob* job, size_t features) noexcept nogil:
    return job.rows * features * job.run * itemsize_of(job.precision)


cdef inline size_t input_count(const BatchNormJob* job) noexcept nogil:
    return 2 if job.dy else 1


# One group

cdef void run_group(void* context, size_t index) noexcept nogil:
    cdef BatchNormJob* job = <BatchNormJob*>context
    cdef Group group
    describe_group(&group, job, index)
    cdef void* scratch = allocate_scratch(&group)
    if not scratch:
        set_atomically(&job.out_of_memory)
        return
    if job.dy:
        run_backward(&group)
    else:
        run_forward(&group)
    free(group.extreme.features)
    free(scratch)


cdef void run_forward(Group* group) noexcept nogil:
    cdef const BatchNormJob* job = group.job
    if job.frozen:
        read_argument(group, MEAN, group.data.mean, default=0)
        read_argument(group, VAR, group.data.var, default=0)
        read_argument(group, RESIDUAL, group.data.residual, default=0)
    else:
        take_statistics(group)
    read_argument(group, GAMMA, group.data.gamma, default=1)
    read_argument(group, BETA, group.data.beta, default=0)
    if not job.out:
        return
    if group.feature_math.prepare_forward(&group.data) and not list_extremes(group):
        return
    write_outputs(group)


cdef void run_backward(Group* group) noexcept nogil:
    cdef const BatchNormJob* job = group.job
    cdef fdl_block all_rows
    group.feature_math.prepare_forward(&group.data)
    take_sums(group)
    if job.plan.groups == 1 and x_has_changed(job):
        return
    if group.feature_math.prepare_backward(&group.data, group.sums_left_range):
        if not list_extremes(group):
            return
        all_rows = block_of(group, 0)
        all_rows.rows = job.rows
        all_rows.length = job.run
        sum_extreme_gradients(&group.extreme, &all_rows)
    write_vector(job, job.dgamma, group.first_feature, group.data.features, group.data.dot)
    write_vector(job, job.dbeta, group.first_feature, group.data.features, group.data.sum)
    write_outputs(group)


cdef void describe_group(Group* group, BatchNormJob* job, size_t index) noexcept nogil:
    cdef fdl_group* data = &group.data
    cdef bint in_place = job.out == job.x or job.out == job.dy
    cdef size_t footprint = array_bytes(job, job.features) * (input_count(job) + 1)
    group.job = job
    group.first_feature = index * job.plan.group_features
    group.passes = fdl_batchnorm_loops_of(job.isa, job.precision)
    group.feature_math = fdl_feature_loops_of(job.isa, job.precision)
    group.sums_left_range = False
    group.extreme.features = NULL
    data.features = min(job.plan.group_features, job.features - group.first_feature)
    data.run = job.run
    data.fold = job.plan.fold
    data.row_stride = job.features * job.run
    data.count = job.rows * job.run
    data.eps = job.eps
    data.frozen = job.frozen
    data.relu = job.relu
    data.checksum = job.takes_checksum
    data.streaming = not in_place and should_stream(footprint)


cdef bint list_extremes(Group* group) noexcept nogil:
    """Returns False if there is no memory for the list."""
    list_extreme_features(&group.extreme, &group.data, group.job.precision)
    if not group.extreme.features:
        set_atomically(&group.job.out_of_memory)
    return group.extreme.features != NULL


# A group's arrays of one number per feature

cdef void* allocate_scratch(Group* group) noexcept nogil:
    """Gives the group its arrays. Returns the memory to free, or NULL if there is none."""
    cdef const BatchNormJob* job = group.job
    cdef fdl_group* data = &group.data
    cdef size_t features = data.features, itemsize = itemsize_of(job.precision)
    cdef size_t columns_per_feature = job.run * data.fold
    cdef size_t columns = features * columns_per_feature if columns_per_feature > 1 else 0
    cdef size_t coefficient_bytes = (features + columns) * itemsize + 4 * CACHE_LINE
    # A table, the flags of extreme features, and two sums for each part.
    cdef size_t numbers = (TABLE_ROWS + 1 + 2 * job.plan.parts) * features
    cdef void* scratch = malloc(
        CACHE_LINE + FDL_COEFFICIENTS * coefficient_bytes + numbers * sizeof(double)
    )
    if not scratch:
        return NULL

    cdef char* unused = <char*>round_up(<size_t>scratch, CACHE_LINE)
    cdef int k
    for k in range(FDL_COEFFICIENTS):
        data.by_feature[k] = take_scratch(&unused, features * itemsize)
        data.by_column[k] = data.by_feature[k]
        if columns:
            data.by_column[k] = take_scratch(&unused, columns * itemsize)

    cdef double* table = job.table + group.first_feature if job.table else <double*>unused
    cdef size_t row_length = job.features if job.table else features
    data.mean = table + <int>MEAN * row_length
    data.var = table + <int>VAR * row_length
    data.residual = table + <int>RESIDUAL * row_length
    data.gamma = table + <int>GAMMA * row_length
    data.beta = table + <int>BETA * row_length
    data.extreme = <int64_t*>unused + TABLE_ROWS * features
    data.sum = <double*>(data.extreme + features)
    data.dot = data.sum + features
    return scratch


cdef inline char* take_scratch(char** unused, size_t size) noexcept nogil:
    """Takes `size` bytes, followed by a cache line of zeros for vector loads to run into."""
    cdef char* start = unused[0]
    memset(start + size, 0, CACHE_LINE)
    unused[0] += round_up(size, CACHE_LINE) + CACHE_LINE
    return start


cdef void read_argument(const Group* group, int row, double* values, double default) noexcept nogil:
    """Converts the group's share of one of forward's per-feature arguments to float64."""
    cdef Vector given = group.job.given[row]
    cdef size_t features = group.data.features, k
    cdef fdl_tile tile = fdl_tile(given.data, 0, given.stride, 1, features)
    if given.data:
        tile.data += <Py_ssize_t>group.first_feature * given.stride
        fdl_tile_loops_of(group.job.isa, FDL_FLOAT64).pack[given.precision](<char*>values, &tile)
    else:
        for k in range(features):
            values[k] = default


cdef void write_vector(
    const BatchNormJob* job, Vector target, size_t first, size_t count, double* values
) noexcept nogil:
    cdef fdl_tile tile = fdl_tile(<char*>values, 0, sizeof(double), 1, count)
    cdef char* start = target.data + first * itemsize_of(target.precision)
    fdl_tile_loops_of(job.isa, target.precision).pack[<int>FDL_FLOAT64](start, &tile)


# The two passes over a group's parts

cdef fdl_block block_of(const Group* group, size_t part) noexcept nogil:
    cdef const BatchNormJob* job = group.job
    cdef size_t row = part // job.plan.parts_per_run * job.plan.part_rows
    cdef size_t position = part % job.plan.parts_per_run * job.plan.part_length
    cdef size_t index = (row * job.features + group.first_feature) * job.run + position
    cdef size_t offset = index * itemsize_of(job.precision)
    return fdl_block(
        x=job.x + offset,
        dy=advance(job.dy, offset),
        out=advance(job.out, offset),
        rows=min(job.plan.part_rows, job.rows - row),
        length=min(job.plan.part_length, job.run - position),
    )


cdef void take_statistics(Group* group) noexcept nogil:
    cdef BatchNormJob* job = group.job
    cdef fdl_statistics_status status
    group.feature_math.guess_pivots(
        &group.data, block_of(group, 0).x, job.plan.sample_offsets, job.plan.samples
    )
    for _ in range(MAX_ATTEMPTS):
        take_sums(group)
        status = group.feature_math.finalize_statistics(&group.data, group.sums_left_range)
        if status == FDL_OUT_OF_RANGE:
            set_atomically(&job.out_of_range)
        if status != FDL_SUM_AGAIN:
            return


cdef void take_sums(Group* group) noexcept nogil:
    cdef const BatchNormJob* job = group.job
    cdef size_t traffic = array_bytes(job, group.data.features) * input_count(job)
    parallel(sum_part, group, job.plan.parts, traffic, True)
    if job.plan.parts > 1:
        clear_range_flag(group)
        group.feature_math.merge(group.data.sum, 2 * group.data.features, job.plan.parts)
        read_range_flag(group)


cdef void sum_part(void* context, size_t part) noexcept nogil:
    cdef Group* group = <Group*>context
    cdef fdl_block block = block_of(group, part)
    cdef size_t offset = part * 2 * group.data.features
    clear_range_flag(group)
    cdef uint32_t checksum = group.passes.sum(
        &group.data, &block, group.data.sum + offset, group.data.dot + offset
    )
    read_range_flag(group)
    add_to_checksum(group.job, checksum)


cdef inline int range_flag(const Group* group) noexcept nogil:
    """The CPU's flag that explains a doubtful sum, at no cost to the loops.

    In the forward direction, underflow tells a feature whose squares vanish from a constant one.
    In the backward direction, overflow tells a huge dy from an infinite one.
    """
    return FE_OVERFLOW if group.job.dy else FE_UNDERFLOW


cdef inline void clear_range_flag(const Group* group) noexcept nogil:
    if fetestexcept(range_flag(group)):  # Testing is much faster than clearing.
        feclearexcept(range_flag(group))


cdef inline void read_range_flag(Group* group) noexcept nogil:
    if fetestexcept(range_flag(group)):
        set_atomically(&group.sums_left_range)


cdef inline void add_to_checksum(BatchNormJob* job, uint32_t checksum) noexcept nogil:
    if not checksum:
        return
    if job.plan.groups == 1 and job.plan.parts == 1:  # An atomic add would slow a tiny call.
        job.checksum += checksum
    else:
        add_atomically(&job.checksum, checksum)


cdef void write_outputs(Group* group) noexcept nogil:
    cdef const BatchNormJob* job = group.job
    cdef size_t traffic = array_bytes(job, group.data.features) * (input_count(job) + 1)
    parallel(write_part, group, job.plan.parts, traffic, False)


cdef void write_part(void* context, size_t part) noexcept nogil:
    cdef Group* group = <Group*>context
    cdef fdl_block block = block_of(group, part)
    cdef double* extreme_outputs = NULL
    # These are computed first, because the loop may overwrite its input.
    if group.extreme.features:
        extreme_outputs = compute_extreme_outputs(&group.extreme, &block)
        if not extreme_outputs:
            set_atomically(&group.job.out_of_memory)
            return
    add_to_checksum(group.job, group.passes.write(&group.data, &block))
    if extreme_outputs:
        store_extreme_outputs(&group.extreme, &block, extreme_outputs)
        free(extreme_outputs)
