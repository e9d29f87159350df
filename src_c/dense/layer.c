/* A layer's passes over its unit-major buffers. layer.h gives the layout and the formulas. */
#include "dense/layer.h"

#include "dense/tiny_gradients.h"
#include "simd/exponential.h"
#include "simd/shuffle.h"

/* Activations and dropout */

INLINE vec activate(fdl_activation kind, vec z) {
    if (kind == FDL_RELU)
        return at_least(z, splat(0));
    if (kind == FDL_TANH)
        return hyperbolic_tangent(z);
    return kind == FDL_SIGMOID ? sigmoid(z) : z;
}

/* The gradient before the activation, from the gradient after it and the activation's result h. */
INLINE vec activate_backward(fdl_activation kind, vec gradient, vec h) {
    if (kind == FDL_RELU)
        return zero_where(h <= 0, gradient);
    if (kind == FDL_TANH)
        return gradient * ((1 - h) * (1 + h));
    return kind == FDL_SIGMOID ? flush_tiny(gradient * h * (1 - h)) : gradient;
}

typedef uint32_t words __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* What the formulas need for one unit. As a local copy, it stays in registers. */
typedef struct {
    fdl_activation activation;
    fdl_batchnorm_place batchnorm;
    fdl_range examples;
    real *products, *outputs, *gradients;
    real bias, mean, scale, beta; /* scale is gamma / deviation. */
    real offset, slope;           /* For BatchNorm's backward pass. */
    bool drops;
    uint32_t hash_start, hash_step, hash_key, drop_below;
    real keep, inverse_keep;
} unit;

/* Scales the kept values of the examples from `i` on, and zeroes the others. */
INLINE vec drop(const unit *u, vec value, size_t i) {
    words hash;
    for (size_t lane = 0; lane < LANES; lane++)
        hash[lane] = lane;
    /* MurmurHash3's finalizer, with half of the key before it and half inside. */
    hash = (hash + (uint32_t)i) * u->hash_step + u->hash_start;
    hash = (hash ^ hash >> 16) * 0x85EBCA6B;
    hash = (hash ^ hash >> 13 ^ u->hash_key) * 0xC2B2AE35;
    hash ^= hash >> 16;
    mask dropped = __builtin_convertvector(hash < u->drop_below, mask);
    return zero_where(dropped, value * u->inverse_keep);
}

INLINE unit describe_layer(const fdl_layer *layer, const fdl_pass *pass, fdl_range examples) {
    return (unit){
        .activation = layer->activation,
        .batchnorm = layer->batchnorm,
        .examples = examples,
        .drops = pass->dropout != 0,
        .hash_step = (uint32_t)layer->units,
        .hash_key = (uint32_t)(pass->dropout_key >> 32),
        .drop_below = (uint32_t)(pass->dropout * 0x1p32),
        .keep = (real)(1 - pass->dropout),
        .inverse_keep = (real)(1 / (1 - pass->dropout)),
    };
}

INLINE real *values_of(char *array) {
    return (real *)array;
}

INLINE void select_unit(unit *u, const fdl_layer *layer, const fdl_pass *pass, size_t k) {
    u->products = values_of(layer->products) + k * pass->stride;
    u->outputs = values_of(layer->outputs) + k * pass->stride;
    u->gradients = pass->training ? values_of(layer->gradients) + k * pass->stride : NULL;
    u->bias = layer->params[FDL_BIAS] ? values_of(layer->params[FDL_BIAS])[k] : 0;
    u->hash_start = (uint32_t)k + (uint32_t)pass->dropout_key;
}

INLINE void select_batchnorm(unit *u, const fdl_layer *layer, size_t k) {
    u->mean = values_of(layer->mean)[k];
    u->scale = values_of(layer->params[FDL_GAMMA])[k] * values_of(layer->inverse_deviation)[k];
    u->beta = values_of(layer->params[FDL_BETA])[k];
}

/* Sweeps along a unit's row */

/* A formula handles the vector of examples from `i` on, in which `padding` marks the lanes past the
 * batch. It returns w and v, and the sweep adds up w and w * v. */
typedef struct {
    vec w, v;
} terms;

typedef terms formula(const unit *u, size_t i, mask padding);

typedef struct {
    double sum, dot;
} totals;

/* A partial sum takes this many cache lines before it is added to a float64 total. */
enum { SUM_DEPTH = 32 };

INLINE void add_line(formula *apply, const unit *u, size_t i, size_t count, line *sum, line *dot) {
    UNROLL
    for (size_t part = 0; part < LINE_VECTORS; part++) {
        size_t before = part * LANES;
        mask padding = {0};
        if (count < LINE_VALUES)
            padding = ~first_lanes(count > before ? count - before : 0);
        terms next = apply(u, i + before, padding);
        sum->part[part] += next.w;
        dot->part[part] = multiply_add(next.w, next.v, dot->part[part]);
    }
}

/* Applies a formula to the unit's examples. The compiler drops any sum that is not used. */
INLINE totals sweep(formula *apply, const unit *u) {
    totals total = {0, 0};
    for (size_t i = u->examples.first; i < u->examples.end;) {
        size_t end = smaller(i + SUM_DEPTH * LINE_VALUES, u->examples.end);
        line sum = {0}, dot = {0};
        for (; i + LINE_VALUES <= end; i += LINE_VALUES)
            add_line(apply, u, i, LINE_VALUES, &sum, &dot);
        if (i < end)
            add_line(apply, u, i, (end - i) % LINE_VALUES, &sum, &dot);
        i = end;
        total.sum += sum_line(sum);
        total.dot += sum_line(dot);
    }
    return total;
}

INLINE vec read_at(const real *row, size_t i, mask padding) {
    return zero_where(padding, load(row + i, LANES));
}

/* Stores a result, and offers it for a sum and a sum of squares. */
INLINE terms write_at(real *row, size_t i, mask padding, vec value) {
    value = zero_where(padding, value);
    store(row + i, value, LANES);
    return (terms){value, value};
}

INLINE vec centred(const unit *u, size_t i, mask padding) {
    return zero_where(padding, load(u->products + i, LANES) - u->mean);
}

/* Forward */

INLINE terms activate_in_place(const unit *u, size_t i, mask padding) {
    vec z = read_at(u->products, i, padding) + u->bias;
    return write_at(u->products, i, padding, activate(u->activation, z));
}

INLINE terms read_products(const unit *u, size_t i, mask padding) {
    vec z = read_at(u->products, i, padding);
    return (terms){z, z};
}

INLINE terms read_deviations(const unit *u, size_t i, mask padding) {
    vec deviation = centred(u, i, padding);
    return (terms){deviation, deviation};
}

INLINE terms write_outputs(const unit *u, size_t i, mask padding) {
    vec h = u->batchnorm == FDL_NO_BATCHNORM
                ? read_at(u->products, i, padding) + u->bias
                : multiply_add(centred(u, i, padding), splat(u->scale), splat(u->beta));
    if (u->batchnorm != FDL_BATCHNORM_AFTER)
        h = activate(u->activation, h);
    return write_at(u->outputs, i, padding, u->drops ? drop(u, h, i) : h);
}

/* Each step is done for all the units before the next, so that their sums overlap in the CPU. */
INLINE double take_statistics(unit u, const fdl_layer *layer, const fdl_pass *pass,
                              fdl_range units) {
    real *mean = values_of(layer->mean), *var = values_of(layer->var);
    const double share = 1.0 / pass->examples;
    for (size_t k = units.first; k < units.end; k++) {
        select_unit(&u, layer, pass, k);
        if (u.batchnorm == FDL_BATCHNORM_AFTER)
            mean[k] = sweep(activate_in_place, &u).sum * share;
        else if (pass->training)
            mean[k] = sweep(read_products, &u).sum * share;
    }
    double variances = 0;
    for (size_t k = units.first; pass->training && k < units.end; k++) {
        select_unit(&u, layer, pass, k);
        u.mean = mean[k];
        var[k] = sweep(read_deviations, &u).dot * share;
        variances += var[k];
    }
    if (!pass->training) {
        size_t bytes = (units.end - units.first) * sizeof(real);
        memcpy(mean + units.first, values_of(layer->running_mean) + units.first, bytes);
        memcpy(var + units.first, values_of(layer->running_var) + units.first, bytes);
    }
    for (size_t k = units.first; k < units.end; k += LANES) {
        size_t count = smaller(units.end - k, LANES);
        vec deviation = root(load(var + k, count) + (real)layer->eps);
        store(values_of(layer->inverse_deviation) + k, 1 / deviation, count);
    }
    return variances;
}

/* How many units' rows fit in the L1 cache together. */
INLINE size_t group_size(const fdl_pass *pass) {
    return 1 + (12 << 10) / (pass->stride * sizeof(real));
}

INLINE double forward_units(unit u, const fdl_layer *layer, const fdl_pass *pass, fdl_range units) {
    double bound = 0;
    for (size_t first = units.first, size = group_size(pass); first < units.end; first += size) {
        fdl_range group = {first, smaller(first + size, units.end)};
        if (u.batchnorm != FDL_NO_BATCHNORM)
            bound += take_statistics(u, layer, pass, group);
        for (size_t k = group.first; k < group.end; k++) {
            select_unit(&u, layer, pass, k);
            if (u.batchnorm != FDL_NO_BATCHNORM)
                select_batchnorm(&u, layer, k);
            if (pass->training)
                bound += sweep(write_outputs, &u).dot;
            else
                sweep(write_outputs, &u);
        }
    }
    return bound;
}

/* The usual layer gets its own copy of a pass, in which the compiler has settled these choices. */
INLINE bool is_usual(unit u) {
    return u.activation == FDL_RELU && u.batchnorm != FDL_BATCHNORM_AFTER && !u.drops;
}

INLINE unit as_usual(unit u, fdl_batchnorm_place batchnorm) {
    u.activation = FDL_RELU;
    u.batchnorm = batchnorm;
    u.drops = false;
    return u;
}

static double forward(const fdl_layer *shared, const fdl_pass *batch, fdl_range units,
                      fdl_range examples) {
    const fdl_layer layer = *shared;
    const fdl_pass pass = *batch;
    const unit u = describe_layer(&layer, &pass, examples);
    if (!is_usual(u))
        return forward_units(u, &layer, &pass, units);
    if (u.batchnorm == FDL_BATCHNORM_BEFORE)
        return forward_units(as_usual(u, FDL_BATCHNORM_BEFORE), &layer, &pass, units);
    return forward_units(as_usual(u, FDL_NO_BATCHNORM), &layer, &pass, units);
}

/* Backward. With g the gradient after BatchNorm, and d its centred input,
 *
 *   dbeta = sum(g)    dgamma = sum(g * d) / deviation
 *   gradient before BatchNorm = (g - offset - d * slope) * scale
 *
 * where offset = dbeta / n, and slope = dgamma / (n * deviation). */

/* Goes back through all that comes after BatchNorm, or through the whole layer if it has none. */
INLINE terms undo_outputs(const unit *u, size_t i, mask padding) {
    vec gradient = read_at(u->gradients, i, padding), h = load(u->outputs + i, LANES);
    if (u->drops) {
        gradient = drop(u, gradient, i);
        h *= u->keep;
    }
    if (u->batchnorm != FDL_BATCHNORM_AFTER)
        gradient = activate_backward(u->activation, gradient, h);
    terms result = write_at(u->gradients, i, padding, gradient);
    if (u->batchnorm != FDL_NO_BATCHNORM)
        result.v = centred(u, i, padding);
    return result;
}

INLINE terms undo_batchnorm(const unit *u, size_t i, mask padding) {
    vec shifted = load(u->gradients + i, LANES) - u->offset;
    vec gradient = multiply_add(centred(u, i, padding), splat(-u->slope), shifted) * u->scale;
    if (u->batchnorm == FDL_BATCHNORM_AFTER)
        gradient = activate_backward(u->activation, gradient, load(u->products + i, LANES));
    return write_at(u->gradients, i, padding, gradient);
}

INLINE double backward_without_batchnorm(unit u, const fdl_layer *layer, const fdl_pass *pass,
                                         fdl_range units) {
    double squares = 0;
    for (size_t k = units.first; k < units.end; k++) {
        select_unit(&u, layer, pass, k);
        totals total = sweep(undo_outputs, &u);
        values_of(layer->grads[FDL_BIAS])[k] = total.sum;
        squares += total.dot + total.sum * total.sum;
    }
    return squares;
}

INLINE double backward_with_batchnorm(unit u, const fdl_layer *layer, const fdl_pass *pass,
                                      fdl_range units) {
    real *dgamma = values_of(layer->grads[FDL_GAMMA]), *dbeta = values_of(layer->grads[FDL_BETA]);
    const real *inverse_deviation = values_of(layer->inverse_deviation);
    const real share = 1.0 / pass->examples;
    double squares = 0;
    for (size_t k = units.first; k < units.end; k++) {
        select_unit(&u, layer, pass, k);
        select_batchnorm(&u, layer, k);
        totals total = sweep(undo_outputs, &u);
        dbeta[k] = total.sum;
        dgamma[k] = total.dot * inverse_deviation[k];
    }
    for (size_t k = units.first; k < units.end; k++) {
        select_unit(&u, layer, pass, k);
        select_batchnorm(&u, layer, k);
        u.offset = dbeta[k] * share;
        u.slope = dgamma[k] * share * inverse_deviation[k];
        totals total = sweep(undo_batchnorm, &u);
        squares += total.dot + dbeta[k] * dbeta[k] + dgamma[k] * dgamma[k];
        if (u.batchnorm == FDL_BATCHNORM_AFTER) {
            values_of(layer->grads[FDL_BIAS])[k] = total.sum;
            squares += total.sum * total.sum;
        }
    }
    return squares;
}

INLINE double backward_units(unit u, const fdl_layer *layer, const fdl_pass *pass,
                             fdl_range units) {
    if (u.batchnorm == FDL_NO_BATCHNORM)
        return backward_without_batchnorm(u, layer, pass, units);
    double squares = 0;
    for (size_t first = units.first, size = group_size(pass); first < units.end; first += size) {
        fdl_range group = {first, smaller(first + size, units.end)};
        squares += backward_with_batchnorm(u, layer, pass, group);
    }
    return squares;
}

static double backward(const fdl_layer *shared, const fdl_pass *batch, fdl_range units) {
    const fdl_layer layer = *shared;
    const fdl_pass pass = *batch;
    const unit u = describe_layer(&layer, &pass, (fdl_range){0, pass.examples});
    if (!is_usual(u))
        return backward_units(u, &layer, &pass, units);
    if (u.batchnorm == FDL_BATCHNORM_BEFORE)
        return backward_units(as_usual(u, FDL_BATCHNORM_BEFORE), &layer, &pass, units);
    return backward_units(as_usual(u, FDL_NO_BATCHNORM), &layer, &pass, units);
}

/* The rest */

static void update_running_statistics(const fdl_layer *layer, size_t examples, double decay,
                                      fdl_range units) {
    real *running_mean = values_of(layer->running_mean),
         *running_var = values_of(layer->running_var);
    const real *mean = values_of(layer->mean), *var = values_of(layer->var);
    const double mean_weight = 1 - decay, var_weight = mean_weight * (examples / (examples - 1.0));
    for (size_t k = units.first; k < units.end; k++) {
        running_mean[k] = decay * running_mean[k] + mean_weight * mean[k];
        running_var[k] = decay * running_var[k] + var_weight * var[k];
    }
}

static double sum_squares(const char *values, size_t size) {
    return sum_of_squares((const real *)values, size);
}

const fdl_layer_loops FDL_TABLE = {
    .forward = forward,
    .backward = backward,
    .update_running_statistics = update_running_statistics,
    .sum_squares = sum_squares,
};
