"""Cuts an array of shape (rows, features, run) into pieces for BatchNorm.

Features are taken in groups. A group that fits in cache is summed and written by one thread, which
reads it from memory only once. A taller one is cut into parts, whose sums are merged pairwise.
Groups and parts depend on the shape alone, so results do not depend on the number of threads.
"""

from fastdl._core.loops cimport ceil_div, even_share, round_up
from fastdl.norm._loops cimport FDL_MAX_COLUMNS, FDL_MAX_RUN_FEATURES

cdef enum:
    # The lanes of the widest vector: the plan is the same for every ISA.
    LANES = 16
    # Groups of half and of several times this size were 5 to 30% slower on 14x14 images.
    GROUP_BYTES = 256 << 10
    # A group's share of each row. With less, cores prefetch each other's outputs and gain nothing.
    PIECE_BYTES = 4096
    # Each part's sums cross between cores: parts of a quarter this size were 15% slower.
    PART_BYTES = 512 << 10
    # An array is cut into at least this many pieces, unless they would be too small to share.
    MIN_PIECES = 4
    MIN_PIECE_BYTES = 24 << 10
    # Values per lane that repay clearing, flushing and merging a lane's sums.
    MIN_DEPTH = 64
    # Folding narrow rows any wider gained nothing.
    FOLDED_COLUMNS = 128


cdef size_t choose_fold(size_t rows, size_t width) noexcept:
    """How many adjoining rows to take as one, so as to fill whole vectors."""
    cdef size_t fold = 1
    while (
        (fold * width < FOLDED_COLUMNS or fold * width % LANES)
        and 2 * fold * width <= <size_t>FDL_MAX_COLUMNS
        and 2 * fold * (MIN_DEPTH // 8 if fold * width < LANES else MIN_DEPTH) <= rows
    ):
        fold *= 2
    return fold


cdef void choose_samples(Plan* plan, size_t rows, size_t row_stride, size_t run) noexcept:
    """Spreads samples by irrational steps, which no period in the data can follow."""
    cdef size_t k, row, position
    cdef double down = 0.5, along = 0.5
    plan.samples = min(rows * run, <size_t>SAMPLES)
    for k in range(plan.samples):
        if plan.samples < SAMPLES:
            row, position = k // run, k % run
        else:
            row, position = <size_t>(down * rows), <size_t>(along * run)
            down += 0.6180339887498949
            along += 0.4142135623730951
            down, along = down - (down >= 1), along - (along >= 1)
        plan.offsets[k] = row * row_stride + position


cdef Plan partition(size_t rows, size_t features, size_t run, size_t itemsize, bint sums) noexcept:
    cdef Plan plan
    # Columns waste no lanes on a short run, but their upkeep takes some rows to repay.
    cdef bint by_columns = run < 2 * LANES or (run < 4 * LANES and rows >= MIN_DEPTH // 2)
    cdef size_t most = FDL_MAX_COLUMNS // run if by_columns else FDL_MAX_RUN_FEATURES
    cdef size_t multiple = LANES if by_columns and most >= LANES else 1
    cdef size_t run_bytes = run * itemsize, wanted = most
    if sums:  # With only one pass, there is nothing to keep in cache.
        wanted = min(GROUP_BYTES // (rows * run_bytes), features // MIN_PIECES)
        wanted = max(wanted, ceil_div(PIECE_BYTES, run_bytes))
    wanted = min(round_up(wanted, multiple), most // multiple * multiple)
    plan.group_features = even_share(features, wanted, multiple)
    plan.groups = ceil_div(features, plan.group_features)
    plan.fold = by_columns
    if by_columns and plan.groups == 1:
        plan.fold = choose_fold(rows, features * run)

    cdef size_t row_bytes = plan.group_features * run_bytes, group_bytes = rows * row_bytes
    cdef size_t part_bytes = min(<size_t>PART_BYTES, group_bytes // MIN_PIECES)
    plan.part_rows, plan.part_length = rows, run
    if group_bytes > PART_BYTES or (plan.groups < MIN_PIECES and part_bytes > MIN_PIECE_BYTES):
        wanted = max(part_bytes // row_bytes, ceil_div(MIN_DEPTH, 1 if by_columns else run))
        multiple = 8 * plan.fold if by_columns else 8 if wanted >= 8 else 1
        plan.part_rows = even_share(rows, wanted, multiple)
        if not by_columns and row_bytes > 2 * part_bytes:
            wanted = max(part_bytes // (plan.group_features * itemsize), <size_t>(64 * LANES))
            plan.part_length = even_share(run, wanted, 8 * LANES)
    plan.parts_per_run = ceil_div(run, plan.part_length)
    plan.parts = ceil_div(rows, plan.part_rows) * plan.parts_per_run
    choose_samples(&plan, rows, features * run, run)
    return plan
