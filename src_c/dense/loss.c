/* Each lane holds one example, so a sum over an example's outputs is a plain loop of vectors. */
#include "dense/loss.h"

#include "dense/tiny_gradients.h"
#include "simd/exponential.h"
#include "simd/shuffle.h"

/* A vector of examples. Output k of each is at z[k * stride]. */
typedef struct {
    const real *z;
    real *result;
    size_t outputs, stride;
    size_t count; /* How many lanes hold examples. The others have z = 0. */
    size_t rows[LANES];
} examples;

/* Stores e^(z - peak) in the result, and its sum over the outputs in `totals`. Returns the peak. */
INLINE vec exponentiate(const examples *some, double *totals) {
    enum { SUM_DEPTH = 16 }; /* Terms in a partial sum, before it is added to a float64 total. */
    vec peak = load(some->z, LANES);
    for (size_t k = 1; k < some->outputs; k++)
        peak = at_least(load(some->z + k * some->stride, LANES), peak);
    memset(totals, 0, LANES * sizeof *totals);
    for (size_t k = 0; k < some->outputs;) {
        vec sum = {0};
        for (size_t end = smaller(k + SUM_DEPTH, some->outputs); k < end; k++) {
            vec e = exponential(load(some->z + k * some->stride, LANES) - peak);
            store(some->result + k * some->stride, e, LANES);
            sum += e;
        }
        add_lanes(totals, sum);
    }
    return peak;
}

INLINE vec reciprocals(const double *totals) {
    vec result;
    for (size_t lane = 0; lane < LANES; lane++)
        result[lane] = 1 / totals[lane];
    return result;
}

INLINE void differentiate_softmax(const fdl_loss *loss, const examples *some, vec scale,
                                  double *losses) {
    double totals[LANES];
    real_bits labels[LANES] = {0};
    vec peak = exponentiate(some, totals), share = reciprocals(totals);
    for (size_t lane = 0; lane < some->count; lane++) {
        labels[lane] = ((const int64_t *)loss->targets)[some->rows[lane]];
        double margin = (double)peak[lane] - some->z[labels[lane] * some->stride + lane];
        losses[lane] = log(totals[lane]) + margin;
    }
    mask label;
    memcpy(&label, labels, sizeof label);
    for (size_t k = 0; k < some->outputs; k++) {
        real *gradient = some->result + k * some->stride;
        vec p = load(gradient, LANES) * share;
        store(gradient, flush_tiny(where(label == (real_bits)k, p - 1, p) * scale), LANES);
    }
}

/* One output's loss, in float64. `tail` is e^-|z|. */
INLINE double loss_of(fdl_loss_kind kind, double z, double target, double tail) {
    if (kind == FDL_BINARY)
        return log1p(tail) + (z > 0 ? z : 0) - target * z;
    if (kind == FDL_POISSON)
        return exp(z) - target + (target > 0 ? target * (log(target) - z) : 0);
    return (z - target) * (z - target) / 2;
}

/* The losses that treat each output on its own. */
INLINE void differentiate_outputs(const fdl_loss *loss, const examples *some, vec scale,
                                  double *losses) {
    const fdl_loss_kind kind = loss->kind;
    memset(losses, 0, some->count * sizeof *losses);
    for (size_t k = 0; k < some->outputs; k++) {
        real gain = loss->gains ? ((const real *)loss->gains)[k] : 1, targets[LANES] = {0};
        double unit = loss->units ? loss->units[k] : 1;
        vec z = load(some->z + k * some->stride, LANES) * gain, mean = z, tail = {0};
        if (kind == FDL_BINARY) {
            mean = sigmoid(z);
            tail = exponential(-magnitude(z));
        } else if (kind == FDL_POISSON) {
            mean = exponential(z);
        }
        for (size_t lane = 0; lane < some->count; lane++) {
            targets[lane] = ((const real *)loss->targets)[some->rows[lane] * some->outputs + k];
            losses[lane] += unit * loss_of(kind, z[lane], targets[lane], tail[lane]);
        }
        vec gradient = (mean - load(targets, LANES)) * scale / gain;
        store(some->result + k * some->stride, flush_tiny(gradient), LANES);
    }
}

INLINE double weight_of(const fdl_loss *loss, size_t row) {
    return loss->weights ? ((const real *)loss->weights)[row] : 1;
}

static void differentiate(const fdl_loss *loss, const fdl_layer *last, size_t stride,
                          fdl_batch batch, fdl_range range, double scale, double *losses) {
    for (size_t i = range.first; i < range.end; i += LANES) {
        examples some = {
            .z = (const real *)last->outputs + i,
            .result = (real *)last->gradients + i,
            .outputs = last->units,
            .stride = stride,
            .count = smaller(range.end - i, LANES),
        };
        real scales[LANES] = {0};
        for (size_t lane = 0; lane < some.count; lane++) {
            some.rows[lane] = fdl_row_of(batch, i + lane);
            scales[lane] = scale * weight_of(loss, some.rows[lane]);
        }
        if (loss->kind == FDL_SOFTMAX)
            differentiate_softmax(loss, &some, load(scales, LANES), losses + i);
        else
            differentiate_outputs(loss, &some, load(scales, LANES), losses + i);
        for (size_t lane = 0; loss->weights && lane < some.count; lane++)
            losses[i + lane] *= weight_of(loss, some.rows[lane]);
    }
}

/* The first lane with an output that is not finite, or the count of lanes if there is none. */
INLINE size_t first_non_finite(const examples *some) {
    vec zeros = {0};
    for (size_t k = 0; k < some->outputs; k++)
        zeros += 0 * load(some->z + k * some->stride, LANES);
    size_t lane = 0;
    while (lane < some->count && zeros[lane] == 0)
        lane++;
    return lane;
}

INLINE void find_classes(const examples *some, int64_t *classes) {
    vec peak = load(some->z, LANES);
    mask position = {0};
    for (size_t k = 1; k < some->outputs; k++) {
        vec z = load(some->z + k * some->stride, LANES);
        mask larger = z > peak;
        position = (larger & (real_bits)k) | (~larger & position);
        peak = where(larger, z, peak);
    }
    for (size_t lane = 0; lane < some->count; lane++)
        classes[lane] = position[lane];
}

/* Applies the loss's link function, and writes one row of `values` for each example. */
INLINE void write_values(fdl_loss_kind kind, const examples *some, real *values) {
    vec share = splat(1);
    if (kind == FDL_SOFTMAX) {
        double totals[LANES];
        exponentiate(some, totals);
        share = reciprocals(totals);
    }
    for (size_t first = 0; first < some->outputs; first += LANES) {
        size_t outputs = smaller(some->outputs - first, LANES);
        vec square[LANES] = {0};
        for (size_t k = 0; k < outputs; k++) {
            vec z = load(some->result + (first + k) * some->stride, LANES);
            square[k] = kind == FDL_BINARY ? sigmoid(z) : z * share;
        }
        transpose(square);
        for (size_t lane = 0; lane < some->count; lane++)
            store(values + lane * some->outputs + first, square[lane], outputs);
    }
}

static size_t predict(fdl_loss_kind kind, const fdl_layer *last, size_t stride, fdl_batch batch,
                      const fdl_predictions *to) {
    for (size_t i = 0; i < batch.size; i += LANES) {
        examples some = {
            .z = (const real *)last->outputs + i,
            .result = (real *)last->outputs + i,
            .outputs = last->units,
            .stride = stride,
            .count = smaller(batch.size - i, LANES),
        };
        size_t row = fdl_row_of(batch, i), finite = first_non_finite(&some);
        if (finite < some.count)
            return i + finite;
        if (to->classes)
            find_classes(&some, to->classes + row);
        if (to->values)
            write_values(kind, &some, (real *)to->values + row * some.outputs);
    }
    return batch.size;
}

static double total_weight(const fdl_loss *loss, fdl_batch batch) {
    if (!loss->weights)
        return batch.size;
    double total = 0;
    for (size_t i = 0; i < batch.size; i++)
        total += weight_of(loss, fdl_row_of(batch, i));
    return total;
}

const fdl_loss_loops FDL_TABLE = {
    .differentiate = differentiate,
    .predict = predict,
    .total_weight = total_weight,
};
