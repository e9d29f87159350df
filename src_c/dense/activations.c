/* Activations, dropout and losses. fastdl/reference/dense.py is their specification. */
#include "dense/activations.h"

#include "simd/exponential.h"

typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* Scales the kept values of positions `i` onwards, and zeroes the others. */
INLINE vec drop(const fdl_activation *job, vec value, size_t i) {
    words hash;
    for (size_t lane = 0; lane < LANES; lane++)
        hash[lane] = lane;
    /* MurmurHash3's finalizer, with half of the key before it and half inside. */
    hash += (uint32_t)i + (uint32_t)job->key;
    hash = (hash ^ hash >> 16) * 0x85EBCA6B;
    hash = (hash ^ hash >> 13 ^ (uint32_t)(job->key >> 32)) * 0xC2B2AE35;
    hash ^= hash >> 16;
    mask dropped = __builtin_convertvector(hash < (uint32_t)(job->dropout * 0x1p32), mask);
    return zero_where(dropped, value * (real)(1 / (1 - job->dropout)));
}

INLINE void activate_vector(const fdl_activation *job, size_t i, size_t column, size_t count) {
    real *values = (real *)job->values + i;
    vec h = load(values, count);
    if (job->bias)
        h += load((const real *)job->bias + column, count);
    if (job->kind == FDL_RELU)
        h = at_least(h, splat(0));
    else if (job->kind == FDL_TANH)
        h = hyperbolic_tangent(h);
    else if (job->kind == FDL_SIGMOID)
        h = sigmoid(h);
    store(values, job->dropout ? drop(job, h, i) : h, count);
}

/* Rows narrower than this are processed as one long run. Row by row, each row's first load would
 * stall behind the masked store that ended the row before. */
enum { NARROW = 64 };

INLINE void activate_narrow(fdl_activation job, size_t i, size_t end) {
    real repeated[NARROW + LANES];
    for (size_t k = 0; job.bias && k < job.width + LANES; k++)
        repeated[k] = k < job.width ? ((const real *)job.bias)[k] : repeated[k - job.width];
    job.bias = job.bias ? (char *)repeated : NULL;
    size_t column = 0, step = LANES % job.width;
    for (; i + LANES <= end; i += LANES) {
        activate_vector(&job, i, column, LANES);
        column += column + step < job.width ? step : step - job.width;
    }
    if (i < end)
        activate_vector(&job, i, column, end - i);
}

static void activate(const fdl_activation *shared, size_t first_row, size_t end_row) {
    const fdl_activation job = *shared;
    if (job.width < NARROW) {
        activate_narrow(job, first_row * job.width, end_row * job.width);
        return;
    }
    for (size_t row = first_row; row < end_row; row++) {
        size_t column = 0;
        for (; column + LANES <= job.width; column += LANES)
            activate_vector(&job, row * job.width + column, column, LANES);
        if (column < job.width)
            activate_vector(&job, row * job.width + column, column, job.width - column);
    }
}

/* Gradients this small change no weight, but their products are subnormal, which slows a BLAS. */
INLINE vec flush_tiny(vec gradient) {
    return zero_where(magnitude(gradient) < (real)power_of_2(-REAL_MAX_EXP * 3 / 4), gradient);
}

INLINE vec backward_vector(const fdl_activation *job, size_t i, size_t count) {
    real *gradient = (real *)job->gradient + i;
    vec dz = load(gradient, count), h = load((const real *)job->values + i, count);
    if (job->dropout) {
        dz = drop(job, dz, i);
        h *= (real)(1 - job->dropout);
    }
    if (job->kind == FDL_RELU)
        dz = zero_where(h <= 0, dz);
    else if (job->kind == FDL_TANH)
        dz *= (1 - h) * (1 + h);
    else if (job->kind == FDL_SIGMOID)
        dz = flush_tiny(dz * h * (1 - h));
    store(gradient, dz, count);
    return dz;
}

static void backward(const fdl_activation *shared, size_t first_column, size_t end_column) {
    enum { DEPTH = 32 }; /* Rows summed before the sums go into float64. */
    const fdl_activation job = *shared;
    size_t columns = end_column - first_column, vectors = (columns + LANES - 1) / LANES;
    vec sums[FDL_MAX_BIAS_COLUMNS / LANES];
    double totals[FDL_MAX_BIAS_COLUMNS];
    memset(sums, 0, vectors * sizeof *sums);
    memset(totals, 0, vectors * LANES * sizeof *totals);
    for (size_t row = 0; row < job.rows; row++) {
        size_t start = row * job.width + first_column, k = 0;
        for (; k < columns / LANES; k++)
            sums[k] += backward_vector(&job, start + k * LANES, LANES);
        if (k < vectors)
            sums[k] += backward_vector(&job, start + k * LANES, columns % LANES);
        if (row % DEPTH == DEPTH - 1 || row == job.rows - 1)
            for (k = 0; k < vectors; k++)
                sums[k] = add_lanes(totals + k * LANES, sums[k]);
    }
    for (size_t k = 0; job.bias && k < columns; k++)
        ((real *)job.bias)[first_column + k] = totals[k];
}

/* What the first pass over a row of softmax leaves for the second. */
typedef struct {
    vec last; /* The row's last vector. Storing it now would stall the next row's first load. */
    double total, margin; /* The sum of e^(z - peak), and peak - z[label]. */
} softmax_row;

INLINE softmax_row exponentiate_row(real *z, size_t width, const int64_t *label) {
    size_t last = (width - 1) / LANES * LANES;
    mask used = first_lanes(width - last);
    vec rest = load(z + last, width - last), peaks = where(used, rest, splat(z[0]));
    for (size_t i = 0; i < last; i += LANES)
        peaks = at_least(load(z + i, LANES), peaks);
    real peak = largest_lane(peaks), chosen = label ? z[*label] : 0;
    double totals[LANES] = {0};
    for (size_t i = 0; i < last; i += LANES) {
        vec e = exponential(load(z + i, LANES) - peak);
        add_lanes(totals, e);
        store(z + i, e, LANES);
    }
    rest = zero_where(~used, exponential(rest - peak));
    add_lanes(totals, rest);
    return (softmax_row){rest, sum_lanes(totals), peak - chosen};
}

/* Writes the probabilities, or with a label their gradient. */
INLINE void finish_row(real *z, size_t width, const softmax_row *row, const int64_t *label,
                       real scale) {
    for (size_t i = 0; i < width; i += LANES) {
        vec p = (i + LANES < width ? load(z + i, LANES) : row->last) * (real)(1 / row->total);
        if (label) {
            size_t lane = (size_t)*label - i;
            mask is_label = lane < LANES ? first_lanes(lane + 1) ^ first_lanes(lane) : (mask){0};
            p = flush_tiny(where(is_label, p - 1, p) * scale);
        }
        store(z + i, p, smaller(width - i, LANES));
    }
}

/* The losses that treat each output on its own: binary cross-entropy, Poisson and squared error. */
INLINE double elementwise_row(const fdl_loss *job, real *z, const real *y, real scale) {
    const fdl_loss_kind kind = job->kind;
    double total = 0;
    for (size_t i = 0; i < job->width; i += LANES) {
        size_t count = smaller(job->width - i, LANES);
        vec output = load(z + i, count), target = load(y + i, count), gain = splat(1);
        if (job->gains) {
            gain = where(first_lanes(count), load((const real *)job->gains + i, count), gain);
            output *= gain;
        }
        vec mean = kind == FDL_BINARY    ? sigmoid(output)
                   : kind == FDL_POISSON ? exponential(output)
                                         : output;
        vec tail = kind == FDL_BINARY ? exponential(-magnitude(output)) : output;
        for (size_t lane = 0; lane < count; lane++) {
            double out = output[lane], wanted = target[lane], loss;
            if (kind == FDL_BINARY) {
                loss = log1p(tail[lane]) + (out > 0 ? out : 0) - wanted * out;
            } else if (kind == FDL_POISSON) {
                /* With a small gain these terms nearly cancel, so the mean needs all its digits. */
                loss = job->gains ? exp(out) : mean[lane];
                loss = loss - wanted + (wanted > 0 ? wanted * (log(wanted) - out) : 0);
            } else {
                loss = (out - wanted) * (out - wanted) / 2;
            }
            total += job->units ? job->units[i + lane] * loss : loss;
        }
        vec gradient = (mean - target) * scale;
        store(z + i, flush_tiny(job->gains ? gradient / gain : gradient), count);
    }
    return total;
}

INLINE double row_scale(const fdl_loss *job, size_t row) {
    return job->weights ? job->scale * ((const real *)job->weights)[row] : job->scale;
}

/* Each step of one row's softmax waits for the step before it. Doing each step for a band of rows
 * gives the CPU independent work to overlap. */
enum { BAND = 16 };

INLINE double softmax_band(const fdl_loss *job, size_t first_row, size_t rows) {
    real *z = (real *)job->outputs + first_row * job->width;
    const int64_t *labels = job->targets ? (const int64_t *)job->targets + first_row : NULL;
    softmax_row sums[BAND];
    double total = 0;
    for (size_t k = 0; k < rows; k++)
        sums[k] = exponentiate_row(z + k * job->width, job->width, labels ? labels + k : NULL);
    for (size_t k = 0; k < rows; k++)
        finish_row(z + k * job->width, job->width, &sums[k], labels ? labels + k : NULL,
                   row_scale(job, first_row + k));
    for (size_t k = 0; labels && k < rows; k++)
        total += row_scale(job, first_row + k) * (log(sums[k].total) + sums[k].margin);
    return total;
}

static double loss(const fdl_loss *shared, size_t first_row, size_t end_row) {
    const fdl_loss job = *shared;
    double total = 0;
    if (job.kind == FDL_SOFTMAX) {
        for (size_t row = first_row; row < end_row; row += BAND)
            total += softmax_band(&job, row, smaller(end_row - row, BAND));
        return total;
    }
    for (size_t row = first_row; row < end_row; row++) {
        real *z = (real *)job.outputs + row * job.width;
        const real *y = (const real *)job.targets + row * job.width;
        double scale = row_scale(&job, row);
        total += scale * elementwise_row(&job, z, y, scale);
    }
    return total;
}

const fdl_dense_loops FDL_TABLE = {.activate = activate, .backward = backward, .loss = loss};
