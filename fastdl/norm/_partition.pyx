"""Cuts an array of shape (rows, features, run) into pieces for BatchNorm.

Features are taken in groups. A group that fits in cache is summed and written by one thread, which
reads it from memory only once. A larger one is cut into parts, whose sums are merged pairwise.
Groups and parts depend on the shape alone, so results do not depend on the number of threads.
"""

from fastdl._core.loops cimport ceil_div, even_share, round_up
from fastdl.norm._loops cimport FDL_MAX_COLUMNS, FDL_MAX_RUN_FEATURES

cdef enum:
    # The lanes of the widest vector: the partition is the same for every instruction set.
    LANES = 16
    # Groups of half and of several times this size were 5 to 30% slower on 14x14 images.
    GROUP_BYTES = 256 << 10
    # A group spans at least this much of each row. With less, cores prefetch each other's outputs.
    MIN_ROW_BYTES = 4096
    # Each part's sums must move between cores, so parts of a quarter this size were 15% slower.
    PART_BYTES = 512 << 10
    # An array is cut into at least this many pieces, unless they would be too small to share.
    MIN_PIECES = 4
    MIN_PIECE_BYTES = 24 << 10
    # With fewer values per lane, clearing and merging the lanes' sums takes most of the time.
    MIN_DEPTH = 64
    # Folding narrow rows any wider gained nothing.
    FOLDED_COLUMNS = 128


cdef Partition partition(
    size_t rows, size_t features, size_t run, size_t itemsize, bint two_passes
) noexcept:
    cdef Partition plan
    # Reading by columns wastes no lanes on a short run, but its setup pays only over enough rows.
    cdef bint by_columns = run < 2 * LANES or (run < 4 * LANES and rows >= MIN_DEPTH // 2)
    plan.group_features = choose_group_size(rows, features, run, itemsize, by_columns, two_passes)
    plan.groups = ceil_div(features, plan.group_features)
    if not by_columns:
        plan.fold = 0
    elif plan.groups == 1:
        plan.fold = choose_fold(rows, features * run)
    else:
        plan.fold = 1
    choose_parts(&plan, rows, run, itemsize)
    choose_samples(&plan, rows, features * run, run)
    return plan


cdef size_t choose_group_size(
    size_t rows, size_t features, size_t run, size_t itemsize, bint by_columns, bint two_passes
) noexcept:
    cdef size_t most = FDL_MAX_COLUMNS // run if by_columns else FDL_MAX_RUN_FEATURES
    cdef size_t multiple = LANES if by_columns and most >= LANES else 1
    cdef size_t run_bytes = run * itemsize
    cdef size_t wanted = most
    if two_passes:  # With only one pass, there is nothing to keep in cache.
        wanted = min(GROUP_BYTES // (rows * run_bytes), features // MIN_PIECES)
        wanted = max(wanted, ceil_div(MIN_ROW_BYTES, run_bytes))
    wanted = min(round_up(wanted, multiple), most // multiple * multiple)
    return even_share(features, wanted, multiple)


cdef size_t choose_fold(size_t rows, size_t width) noexcept:
    """How many adjoining rows to take as one, so as to fill whole vectors."""
    cdef size_t fold = 1, columns, min_depth
    while True:
        columns = fold * width
        min_depth = MIN_DEPTH // 8 if columns < LANES else MIN_DEPTH
        if columns >= FOLDED_COLUMNS and columns % LANES == 0:
            return fold
        if 2 * columns > <size_t>FDL_MAX_COLUMNS or 2 * fold * min_depth > rows:
            return fold
        fold *= 2


cdef void choose_parts(Partition* plan, size_t rows, size_t run, size_t itemsize) noexcept:
    cdef size_t row_bytes = plan.group_features * run * itemsize
    cdef size_t group_bytes = rows * row_bytes
    cdef size_t part_bytes = min(<size_t>PART_BYTES, group_bytes // MIN_PIECES)
    cdef bint too_few_groups = plan.groups < MIN_PIECES and part_bytes > MIN_PIECE_BYTES
    cdef size_t wanted
    plan.part_rows = rows
    plan.part_length = run
    if group_bytes > PART_BYTES or too_few_groups:
        # The loops sum 8 rows, or 8 vectors along a run, at a time.
        if plan.fold:
            wanted = max(part_bytes // row_bytes, <size_t>MIN_DEPTH)
            plan.part_rows = even_share(rows, wanted, 8 * plan.fold)
        else:
            wanted = max(part_bytes // row_bytes, ceil_div(MIN_DEPTH, run))
            plan.part_rows = even_share(rows, wanted, 8 if wanted >= 8 else 1)
            if row_bytes > 2 * part_bytes:
                wanted = part_bytes // (plan.group_features * itemsize)
                wanted = max(wanted, <size_t>(MIN_DEPTH * LANES))
                plan.part_length = even_share(run, wanted, 8 * LANES)
    plan.parts_per_run = ceil_div(run, plan.part_length)
    plan.parts = ceil_div(rows, plan.part_rows) * plan.parts_per_run


cdef void choose_samples(Partition* plan, size_t rows, size_t row_stride, size_t run) noexcept:
    """Spreads samples by irrational steps, which no period in the data can follow."""
    cdef size_t k, row, position
    cdef double row_fraction = 0.5, run_fraction = 0.5
    plan.samples = min(rows * run, <size_t>PIVOT_SAMPLES)
    for k in range(plan.samples):
        if plan.samples < PIVOT_SAMPLES:
            row = k // run
            position = k % run
        else:
            row = <size_t>(row_fraction * rows)
            position = <size_t>(run_fraction * run)
            row_fraction = wrapped(row_fraction + 0.6180339887498949)
            run_fraction = wrapped(run_fraction + 0.4142135623730951)
        plan.sample_offsets[k] = row * row_stride + position


cdef inline double wrapped(double fraction) noexcept:
    return fraction - (fraction >= 1)
