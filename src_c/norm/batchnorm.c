/* The passes of BatchNorm over its data. batchnorm.h gives the layout and the formulas. */
#include "norm/batchnorm.h"

#include "simd/checksum.h"
#include "simd/simd.h"

/* Which loop to compile. Callers pass constants, so that each combination becomes its own loop. */
typedef struct {
    bool backward, relu, frozen, checksum;
} variant;

enum {
    /* A stack is up to DEPTH vectors that are summed in a register. After DEPTH * DEPTH values, a
     * partial sum moves into float64. */
    DEPTH = 8,
    /* The limits in choose_prefetch_distance, in bytes. */
    FITS_L1_BYTES = 8192,
    ALONG_ROW_BYTES = 384,
    ALONG_RUN_BYTES = 2048,
};

typedef struct {
    vec prescale, pivot, scale, shift, offset, slope;
} coefficients;

/* Local copies of what the loops need, which the compiler knows that no store can change. */
typedef struct {
    variant kind;
    const real *x, *dy;
    real *out;
    const real *coefficient[FDL_COEFFICIENTS];
    size_t prefetch_distance;
    checksum_lanes *checksum;
} operands;

/* A band is the rows that are summed at a time. Backward reads dy as well as x, and with DEPTH rows
 * of each it was 20% slower on wide rows. */
INLINE size_t band_depth(variant kind) {
    return kind.backward ? DEPTH / 2 : DEPTH;
}

/* How many values ahead the sums prefetch. Hardware prefetchers lose track of DEPTH rows at once,
 * and this gained 10 to 25% on arrays larger than the L2 cache. */
INLINE size_t choose_prefetch_distance(variant kind, const fdl_group *group) {
    if (group->fold) {
        size_t band = band_depth(kind) * group->row_stride * group->fold;
        return band * sizeof(real) <= FITS_L1_BYTES ? band : ALONG_ROW_BYTES / sizeof(real);
    }
    size_t run_bytes = group->run * sizeof(real);
    if (run_bytes <= ALONG_RUN_BYTES) /* The same place in the next feature. */
        return group->run;
    if (run_bytes <= FITS_L1_BYTES) /* The same place in the next row. */
        return group->row_stride;
    return ALONG_RUN_BYTES / sizeof(real);
}

INLINE operands operands_of(variant kind, const fdl_group *group, const fdl_block *block,
                            checksum_lanes *checksum) {
    operands with = {
        .kind = kind,
        .x = (const real *)block->x,
        .dy = (const real *)block->dy,
        .out = (real *)block->out,
        .prefetch_distance = choose_prefetch_distance(kind, group),
        .checksum = checksum,
    };
    for (int k = 0; k < FDL_COEFFICIENTS; k++)
        with.coefficient[k] = (const real *)group->by_column[k];
    return with;
}

INLINE vec coefficient(const operands *with, int k, size_t index, bool same_in_all_lanes) {
    const real *address = with->coefficient[k] + index;
    return same_in_all_lanes ? splat(*address) : load(address, LANES);
}

INLINE coefficients coefficients_at(const operands *with, size_t index, bool same_in_all_lanes) {
    return (coefficients){
        .prescale = coefficient(with, FDL_PRESCALE, index, same_in_all_lanes),
        .pivot = coefficient(with, FDL_PIVOT, index, same_in_all_lanes),
        .scale = coefficient(with, FDL_SCALE, index, same_in_all_lanes),
        .shift = coefficient(with, FDL_SHIFT, index, same_in_all_lanes),
        .offset = coefficient(with, FDL_OFFSET, index, same_in_all_lanes),
        .slope = coefficient(with, FDL_SLOPE, index, same_in_all_lanes),
    };
}

INLINE coefficients of_columns(const operands *with, size_t first_column) {
    return coefficients_at(with, first_column, false);
}

INLINE coefficients of_feature(const operands *with, size_t feature) {
    return coefficients_at(with, feature, true);
}

/* The formulas */

/* A pass calls this exactly once for each value of x, as the checksum needs. */
INLINE vec centred(const operands *with, const coefficients *c, size_t i, size_t count) {
    vec x = load(with->x + i, count);
    if (with->kind.checksum) {
        x = in_register(x);
        *with->checksum = add_to_checksum(*with->checksum, x);
    }
    return multiply_add(x, c->prescale, -c->pivot);
}

INLINE vec normalized(const coefficients *c, vec d) {
    return multiply_add(d, c->scale, c->shift);
}

/* dy, or 0 where the ReLU gave 0. The mask comes from the same operations that made y. */
INLINE vec masked_dy(const operands *with, const coefficients *c, vec d, size_t i, size_t count) {
    vec dy = load(with->dy + i, count);
    return with->kind.relu ? zero_where(normalized(c, d) <= 0, dy) : dy;
}

/* y or dx. */
INLINE vec result(const operands *with, const coefficients *c, size_t i, size_t count) {
    vec d = centred(with, c, i, count);
    if (!with->kind.backward)
        return with->kind.relu ? at_least(normalized(c, d), splat(0)) : normalized(c, d);
    vec dy = masked_dy(with, c, d, i, count);
    vec gain = c->scale * c->prescale;
    if (with->kind.frozen) /* A slope of 0 would not do: an infinite d would make it NaN. */
        return dy * gain;
    return multiply_add(d, -c->slope, dy - c->offset) * gain;
}

/* The first pass: sums */

typedef struct {
    vec sum, dot;
} sums;

/* Adds `depth` vectors, `step` apart, to `total`. Lanes from `count` on add nothing. */
INLINE void add_stack(sums *total, const operands *with, const coefficients *c, size_t i,
                      size_t step, size_t depth, size_t count) {
    sums stack = {{0}, {0}};
#pragma GCC unroll 8
    for (size_t k = 0; k < depth; k++, i += step) {
        __builtin_prefetch(with->x + i + with->prefetch_distance);
        if (with->kind.backward)
            __builtin_prefetch(with->dy + i + with->prefetch_distance);
        vec d = centred(with, c, i, count);
        vec weight = with->kind.backward ? masked_dy(with, c, d, i, count) : d;
        stack.sum += weight;
        stack.dot = multiply_add(weight, d, stack.dot);
    }
    mask unused = ~first_lanes(count);
    total->sum += count == LANES ? stack.sum : zero_where(unused, stack.sum);
    total->dot += count == LANES ? stack.dot : zero_where(unused, stack.dot);
}

/* One float64 total for each lane. */
typedef struct {
    _Alignas(CACHE_LINE) double sum[FDL_MAX_COLUMNS + CACHE_LINE], dot[FDL_MAX_COLUMNS];
} totals;

/* Moves partial sums into the totals, and keeps what rounding left out. */
INLINE void flush(sums *partial, totals *lanes, size_t index) {
    partial->sum = add_lanes(lanes->sum + index, partial->sum);
    partial->dot = add_lanes(lanes->dot + index, partial->dot);
}

INLINE void add_band(sums *partial, const operands *with, size_t i, size_t stride, size_t depth,
                     size_t columns) {
    size_t column = 0;
    for (; column + LANES <= columns; column += LANES) {
        coefficients c = of_columns(with, column);
        add_stack(partial++, with, &c, i + column, stride, depth, LANES);
    }
    if (column < columns) {
        coefficients c = of_columns(with, column);
        add_stack(partial, with, &c, i + column, stride, depth, columns - column);
    }
}

INLINE void sum_columns(const operands *with, const fdl_group *group, const fdl_block *block,
                        double *sum, double *dot) {
    size_t width = group->features * group->run, fold = group->fold;
    size_t columns = width * fold, stride = group->row_stride * fold, rows = block->rows / fold;
    size_t vectors = (columns + LANES - 1) / LANES;
    sums partial[FDL_MAX_COLUMNS / LANES];
    totals lanes;
    memset(partial, 0, vectors * sizeof *partial);
    memset(lanes.sum, 0, vectors * LANES * sizeof(double));
    memset(lanes.dot, 0, vectors * LANES * sizeof(double));

    /* First the last few rows, which do not fill a folded row. */
    add_band(partial, with, rows * stride, 0, 1, block->rows % fold * width);
    size_t row = 0, depth = band_depth(with->kind);
    do {
        size_t end = smaller(row + DEPTH * DEPTH, rows);
        for (; row + depth <= end; row += depth)
            add_band(partial, with, row * stride, stride, depth, columns);
        if (row < end)
            add_band(partial, with, row * stride, stride, end - row, columns);
        row = end;
        for (size_t k = 0; k < vectors; k++)
            flush(&partial[k], &lanes, k * LANES);
    } while (row < rows);

    /* Adds the folded rows pairwise, and then the columns of each feature. */
    for (; fold > 1; fold -= fold / 2) {
        size_t upper_half = (fold - fold / 2) * width;
        for (size_t k = 0; k < fold / 2 * width; k++) {
            lanes.sum[k] += lanes.sum[upper_half + k];
            lanes.dot[k] += lanes.dot[upper_half + k];
        }
    }
    if (group->run == 1) {
        memcpy(sum, lanes.sum, width * sizeof *sum);
        memcpy(dot, lanes.dot, width * sizeof *dot);
        return;
    }
    for (size_t feature = 0, k = 0; feature < group->features; feature++) {
        double feature_sum = 0, feature_dot = 0;
#pragma GCC unroll 1
        for (size_t end = k + group->run; k < end; k++) {
            feature_sum += lanes.sum[k];
            feature_dot += lanes.dot[k];
        }
        sum[feature] = feature_sum;
        dot[feature] = feature_dot;
    }
}

/* Adds one feature's runs in `depth` rows. Stacks lie along each run for as long as whole ones fit.
 * The ends of the runs are then stacked across the rows. */
INLINE sums add_runs(sums partial, totals *lanes, const operands *with, size_t feature, size_t i,
                     size_t stride, size_t depth, size_t length) {
    coefficients c = of_feature(with, feature);
    size_t along = length - length % (DEPTH * LANES), stacks = 0;
    for (size_t row = 0; along && row < depth; row++)
        for (size_t k = 0; k < along; k += DEPTH * LANES) {
            add_stack(&partial, with, &c, i + row * stride + k, LANES, DEPTH, LANES);
            if (++stacks % DEPTH == 0)
                flush(&partial, lanes, feature * LANES);
        }
    size_t k = along;
    for (; k + LANES <= length; k += LANES)
        add_stack(&partial, with, &c, i + k, stride, depth, LANES);
    if (k < length)
        add_stack(&partial, with, &c, i + k, stride, depth, length - k);
    flush(&partial, lanes, feature * LANES);
    return partial;
}

INLINE void sum_runs(const operands *with, const fdl_group *group, const fdl_block *block,
                     double *sum, double *dot) {
    size_t features = group->features, stride = group->row_stride, length = block->length;
    sums partial[FDL_MAX_RUN_FEATURES];
    totals lanes;
    memset(partial, 0, features * sizeof *partial);
    memset(lanes.sum, 0, features * LANES * sizeof(double));
    memset(lanes.dot, 0, features * LANES * sizeof(double));
    for (size_t row = 0; row < block->rows; row += DEPTH)
        for (size_t feature = 0; feature < features; feature++) {
            size_t i = row * stride + feature * group->run, depth = block->rows - row;
            sums *own = &partial[feature];
            if (depth >= DEPTH) /* With a constant depth, the loops are unrolled. */
                *own = add_runs(*own, &lanes, with, feature, i, stride, DEPTH, length);
            else
                *own = add_runs(*own, &lanes, with, feature, i, stride, depth, length);
        }
    for (size_t feature = 0; feature < features; feature++) {
        sum[feature] = sum_pairwise(lanes.sum + feature * LANES, LANES);
        dot[feature] = sum_pairwise(lanes.dot + feature * LANES, LANES);
    }
}

INLINE uint32_t sum_pass(variant kind, const fdl_group *group, const fdl_block *block, double *sum,
                         double *dot) {
    checksum_lanes checksum = {0};
    const operands with = operands_of(kind, group, block, &checksum);
    if (group->fold)
        sum_columns(&with, group, block, sum, dot);
    else
        sum_runs(&with, group, block, sum, dot);
    return finish_checksum(checksum);
}

INLINE uint32_t sum_backward(bool relu, const fdl_group *group, const fdl_block *block, double *sum,
                             double *dot) {
    const variant plain = {.backward = true, .relu = relu};
    const variant checked = {.backward = true, .relu = relu, .checksum = true};
    if (group->checksum)
        return sum_pass(checked, group, block, sum, dot);
    return sum_pass(plain, group, block, sum, dot);
}

static uint32_t sum_block(const fdl_group *group, const fdl_block *block, double *sum,
                          double *dot) {
    if (!block->dy)
        return sum_pass((variant){.backward = false}, group, block, sum, dot);
    if (group->relu)
        return sum_backward(true, group, block, sum, dot);
    return sum_backward(false, group, block, sum, dot);
}

/* The second pass: outputs
 *
 * They are written strictly in memory order. Four rows at a time took 1.6 times as long. */

/* How a stretch of output gets its coefficients and reaches memory. The flags are constants. */
typedef struct {
    const coefficients *shared; /* NULL where each column has its own. */
    bool prescaled, streaming;
} write_mode;

INLINE void write_vector(const operands *with, write_mode mode, size_t i, size_t column,
                         size_t count) {
    coefficients c = mode.shared ? *mode.shared : of_columns(with, column);
    if (!mode.prescaled) /* Loads limit the speed here, so this saves one. */
        c.prescale = splat(1);
    if (mode.streaming && count == LANES)
        stream(with->out + i, result(with, &c, i, LANES));
    else
        store(with->out + i, result(with, &c, i, count), count);
}

/* Writes `length` values from index `i` on. Columns start again after every `period`. */
INLINE void write_stretch(const operands *with, write_mode mode, size_t i, size_t length,
                          size_t period) {
    size_t end = i + length, column = 0;
    if (mode.streaming || length >= DEPTH * LANES)
        column = smaller(until_aligned(with->out + i), length);
    if (column)
        write_vector(with, mode, i, 0, column);
    for (i += column; i + LANES <= end;) {
        while (!mode.shared && column >= period)
            column -= period;
        size_t last = mode.shared ? end - LANES : smaller(end - LANES, i + period - column - 1);
        for (; i <= last; i += LANES, column += LANES)
            write_vector(with, mode, i, column, LANES);
    }
    if (i < end)
        write_vector(with, mode, i, mode.shared ? 0 : column % period, end - i);
}

INLINE void write_columns(const operands *with, write_mode mode, const fdl_group *group,
                          size_t rows) {
    size_t width = group->features * group->run, stride = group->row_stride;
    bool rows_adjoin = width == stride;
    size_t stretches = rows_adjoin ? 1 : rows;
    size_t length = rows_adjoin ? rows * width : width;
    size_t period = width * group->fold;
    for (size_t k = 0; k < stretches; k++)
        write_stretch(with, mode, k * stride, length, period);
}

INLINE void write_runs(const operands *with, bool streaming, const fdl_group *group,
                       const fdl_block *block) {
    size_t features = group->features, run = group->run, stride = group->row_stride;
    size_t rows = block->rows, length = block->length;
    for (size_t row = 0; row < rows; row++)
        for (size_t feature = 0; feature < features; feature++) {
            coefficients c = of_feature(with, feature);
            write_mode mode = {.shared = &c, .prescaled = true, .streaming = streaming};
            write_stretch(with, mode, row * stride + feature * run, length, 0);
        }
}

INLINE uint32_t write_pass(variant kind, const fdl_group *group, const fdl_block *block) {
    checksum_lanes checksum = {0};
    const operands with = operands_of(kind, group, block, &checksum);
    if (!group->fold && group->streaming)
        write_runs(&with, true, group, block);
    else if (!group->fold)
        write_runs(&with, false, group, block);
    else if (group->unusual)
        write_columns(&with, (write_mode){.prescaled = true}, group, block->rows);
    else if (group->streaming)
        write_columns(&with, (write_mode){.streaming = true}, group, block->rows);
    else
        write_columns(&with, (write_mode){0}, group, block->rows);
    if (group->streaming)
        finish_streaming();
    return finish_checksum(checksum);
}

INLINE uint32_t write_variant(bool relu, const fdl_group *group, const fdl_block *block) {
    if (block->dy && group->frozen)
        return write_pass((variant){.backward = true, .relu = relu, .frozen = true}, group, block);
    if (block->dy)
        return write_pass((variant){.backward = true, .relu = relu}, group, block);
    if (group->checksum)
        return write_pass((variant){.relu = relu, .checksum = true}, group, block);
    return write_pass((variant){.relu = relu}, group, block);
}

static uint32_t write_block(const fdl_group *group, const fdl_block *block) {
    return group->relu ? write_variant(true, group, block) : write_variant(false, group, block);
}

const fdl_batchnorm_loops FDL_TABLE = {.sum = sum_block, .write = write_block};
