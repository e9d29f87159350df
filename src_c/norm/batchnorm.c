/* The passes of BatchNorm over its data. batchnorm.h gives the layout and the formulas. */
#include "norm/batchnorm.h"

#include "simd/simd.h"

typedef enum { FORWARD, FORWARD_RELU, BACKWARD, BACKWARD_RELU } pass;

enum {
    /* Sums go up to DEPTH deep in a register, and into float64 after DEPTH * DEPTH values. */
    DEPTH = 8,
    /* Hardware prefetchers lose track of DEPTH streams. Fetching the next band of rows if it fits
     * in the first cache, or else further along each row, gained 10 to 25% beyond the second. */
    NEXT_BAND_BYTES = 8192,
    ALONG_BYTES = 384,
};

typedef struct {
    vec zoom, pivot, scale, shift, offset, slope;
} coefficients;

/* Local copies of what the loops need, which the compiler knows that no store can change. */
typedef struct {
    pass kind;
    const real *x, *dy;
    real *out;
    const real *coefficient[FDL_COEFFICIENTS];
    size_t ahead;
} operands;

/* Rows summed at a time. With dy beside x, twice as many streams were 20% slower on wide rows. */
INLINE size_t band_depth(pass kind) {
    return kind == FORWARD ? DEPTH : DEPTH / 2;
}

INLINE operands operands_of(pass kind, const fdl_group *group, const fdl_block *block) {
    size_t band = band_depth(kind) * group->row_stride * group->fold;
    operands with = {
        .kind = kind,
        .x = (const real *)block->x,
        .dy = (const real *)block->dy,
        .out = (real *)block->out,
        .ahead = band && band * sizeof(real) <= NEXT_BAND_BYTES ? band : ALONG_BYTES / sizeof(real),
    };
    for (int k = 0; k < FDL_COEFFICIENTS; k++)
        with.coefficient[k] = (const real *)group->by_column[k];
    return with;
}

INLINE vec coefficient(const operands *with, int k, size_t index, bool same_in_all_lanes) {
    const real *address = with->coefficient[k] + index;
    return same_in_all_lanes ? splat(*address) : load(address, LANES);
}

INLINE coefficients coefficients_at(const operands *with, size_t index, bool same) {
    return (coefficients){
        coefficient(with, FDL_ZOOM, index, same),   coefficient(with, FDL_PIVOT, index, same),
        coefficient(with, FDL_SCALE, index, same),  coefficient(with, FDL_SHIFT, index, same),
        coefficient(with, FDL_OFFSET, index, same), coefficient(with, FDL_SLOPE, index, same)};
}

/* The formulas */

INLINE vec centred(const operands *with, const coefficients *c, size_t i, size_t count) {
    return multiply_add(load(with->x + i, count), c->zoom, -c->pivot);
}

INLINE vec normalized(const coefficients *c, vec d) {
    return multiply_add(d, c->scale, c->shift);
}

/* Recomputes the ReLU's mask, by the very operations that made y. */
INLINE vec upstream(const operands *with, const coefficients *c, vec d, size_t i, size_t count) {
    vec dy = load(with->dy + i, count);
    return with->kind == BACKWARD_RELU ? zero_where(normalized(c, d) <= 0, dy) : dy;
}

INLINE vec result(const operands *with, const coefficients *c, size_t i, size_t count) {
    vec d = centred(with, c, i, count);
    if (with->kind == FORWARD)
        return normalized(c, d);
    if (with->kind == FORWARD_RELU)
        return at_least(normalized(c, d), splat(0));
    vec dy = upstream(with, c, d, i, count);
    return multiply_add(d, -c->slope, dy - c->offset) * c->scale * c->zoom;
}

/* Sums */

typedef struct {
    vec sum, dot;
} sums;

/* Adds `depth` vectors, `step` apart, to `total`. Lanes from `count` on add nothing. */
INLINE void add_stack(sums *total, const operands *with, const coefficients *c, size_t i,
                      size_t step, size_t depth, size_t count) {
    sums stack = {{0}, {0}};
#pragma GCC unroll 8
    for (size_t k = 0; k < depth; k++, i += step) {
        __builtin_prefetch(with->x + i + with->ahead);
        if (with->kind != FORWARD)
            __builtin_prefetch(with->dy + i + with->ahead);
        vec d = centred(with, c, i, count);
        vec weight = with->kind == FORWARD ? d : upstream(with, c, d, i, count);
        stack.sum += weight;
        stack.dot = multiply_add(weight, d, stack.dot);
    }
    mask unused = ~first_lanes(count);
    total->sum += count == LANES ? stack.sum : zero_where(unused, stack.sum);
    total->dot += count == LANES ? stack.dot : zero_where(unused, stack.dot);
}

typedef struct {
    _Alignas(CACHE_LINE) double sum[FDL_MAX_COLUMNS + CACHE_LINE], dot[FDL_MAX_COLUMNS];
} totals;

INLINE void flush(sums *partial, totals *lanes, size_t index) {
    partial->sum = add_lanes(lanes->sum + index, partial->sum);
    partial->dot = add_lanes(lanes->dot + index, partial->dot);
}

INLINE void add_band(sums *partial, const operands *with, size_t i, size_t stride, size_t depth,
                     size_t columns) {
    size_t column = 0;
    for (; column + LANES <= columns; column += LANES) {
        coefficients c = coefficients_at(with, column, false);
        add_stack(partial++, with, &c, i + column, stride, depth, LANES);
    }
    if (column < columns) {
        coefficients c = coefficients_at(with, column, false);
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

    for (; fold > 1; fold -= fold / 2)
        for (size_t k = 0, from = (fold - fold / 2) * width; k < fold / 2 * width; k++) {
            lanes.sum[k] += lanes.sum[from + k];
            lanes.dot[k] += lanes.dot[from + k];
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

/* Adds one feature's runs in `depth` rows: stacks lie along a run while they fit, then across. */
INLINE sums add_runs(sums partial, totals *lanes, const operands *with, size_t feature, size_t i,
                     size_t stride, size_t depth, size_t length) {
    coefficients c = coefficients_at(with, feature, true);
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
            if (depth >= DEPTH)
                *own = add_runs(*own, &lanes, with, feature, i, stride, DEPTH, length);
            else
                *own = add_runs(*own, &lanes, with, feature, i, stride, depth, length);
        }
    for (size_t feature = 0; feature < features; feature++) {
        sum[feature] = sum_lanes(lanes.sum + feature * LANES);
        dot[feature] = sum_lanes(lanes.dot + feature * LANES);
    }
}

INLINE void sum_pass(pass kind, const fdl_group *group, const fdl_block *block, double *sum,
                     double *dot) {
    const operands with = operands_of(kind, group, block);
    if (group->fold)
        sum_columns(&with, group, block, sum, dot);
    else
        sum_runs(&with, group, block, sum, dot);
}

static void sum_block(const fdl_group *group, const fdl_block *block, double *sum, double *dot) {
    if (!block->dy)
        sum_pass(FORWARD, group, block, sum, dot);
    else if (!group->relu)
        sum_pass(BACKWARD, group, block, sum, dot);
    else
        sum_pass(BACKWARD_RELU, group, block, sum, dot);
}

/* Outputs. They are written strictly in memory order: four rows at a time took 1.6 times as long.
 */

/* How a stretch of output gets its coefficients and reaches memory. The flags are constants. */
typedef struct {
    const coefficients *shared; /* NULL where each column has its own. */
    bool zoomed, streaming;
} manner;

INLINE void write_vector(const operands *with, manner how, size_t i, size_t column, size_t count) {
    coefficients c = how.shared ? *how.shared : coefficients_at(with, column, false);
    if (!how.zoomed) /* Loads are the limit here, and this one is rarely needed. */
        c.zoom = splat(1);
    if (how.streaming && count == LANES)
        stream(with->out + i, result(with, &c, i, LANES));
    else
        store(with->out + i, result(with, &c, i, count), count);
}

/* Writes `length` values from index `i` on. Columns start again after every `period`. */
INLINE void write_stretch(const operands *with, manner how, size_t i, size_t length,
                          size_t period) {
    size_t end = i + length, column = 0;
    if (how.streaming || length >= DEPTH * LANES)
        column = smaller(until_aligned(with->out + i), length);
    if (column)
        write_vector(with, how, i, 0, column);
    for (i += column; i + LANES <= end;) {
        while (!how.shared && column >= period)
            column -= period;
        size_t last = how.shared ? end - LANES : smaller(end - LANES, i + period - column - 1);
        for (; i <= last; i += LANES, column += LANES)
            write_vector(with, how, i, column, LANES);
    }
    if (i < end)
        write_vector(with, how, i, how.shared ? 0 : column % period, end - i);
}

INLINE void write_columns(const operands *with, manner how, const fdl_group *group, size_t rows) {
    size_t width = group->features * group->run, stride = group->row_stride;
    size_t stretches = width == stride ? 1 : rows, period = width * group->fold;
    for (size_t row = 0; row < stretches; row++)
        write_stretch(with, how, row * stride, width == stride ? rows * width : width, period);
}

INLINE void write_runs(const operands *with, bool streaming, const fdl_group *group,
                       const fdl_block *block) {
    size_t features = group->features, run = group->run, stride = group->row_stride;
    size_t rows = block->rows, length = block->length;
    for (size_t row = 0; row < rows; row++)
        for (size_t feature = 0; feature < features; feature++) {
            coefficients c = coefficients_at(with, feature, true);
            manner how = {.shared = &c, .zoomed = true, .streaming = streaming};
            write_stretch(with, how, row * stride + feature * run, length, 0);
        }
}

INLINE void write_pass(pass kind, const fdl_group *group, const fdl_block *block) {
    const operands with = operands_of(kind, group, block);
    if (!group->fold && group->streaming)
        write_runs(&with, true, group, block);
    else if (!group->fold)
        write_runs(&with, false, group, block);
    else if (group->zoomed)
        write_columns(&with, (manner){.zoomed = true}, group, block->rows);
    else if (group->streaming)
        write_columns(&with, (manner){.streaming = true}, group, block->rows);
    else
        write_columns(&with, (manner){0}, group, block->rows);
}

static void write_block(const fdl_group *group, const fdl_block *block) {
    if (!block->dy && !group->relu)
        write_pass(FORWARD, group, block);
    else if (!block->dy)
        write_pass(FORWARD_RELU, group, block);
    else if (!group->relu)
        write_pass(BACKWARD, group, block);
    else
        write_pass(BACKWARD_RELU, group, block);
    if (group->streaming)
        finish_streaming();
}

const fdl_batchnorm_loops FDL_TABLE = {.sums = sum_block, .apply = write_block};
