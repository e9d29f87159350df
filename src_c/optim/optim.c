/* Each formula keeps the order of operations of fastdl/reference/optim.py, which it equals bit for
 * bit. Options are scalars or loop-invariant branches, never copies of a formula. */
#include "optim/optim.h"

#include "simd/simd.h"

typedef struct {
    real *param, *state[3];
    const real *grad;
    bool decays, nesterov;
    vec grad_scale, weight_decay, shrink, keep1, take1, keep2, take2;
    vec nesterov_velocity, nesterov_grad, eps_inside, root_scale, eps, rate;
} operands;

/* Updates `count` values from index `i` on. */
typedef void formula(const operands *with, size_t i, size_t count);

/* Decaying state would otherwise stick at a subnormal, which many CPUs handle slowly. */
INLINE vec flush_subnormal(vec value) {
    return zero_where(magnitude(value) < REAL_MIN, value);
}

INLINE vec blend(real *state, vec keep, vec addend, size_t count) {
    vec value = flush_subnormal(keep * load(state, count) + addend);
    store(state, value, count);
    return value;
}

INLINE vec gradient(const operands *with, vec param, size_t i, size_t count) {
    vec grad = with->grad_scale * load(with->grad + i, count);
    return with->decays ? grad + with->weight_decay * param : grad;
}

INLINE void descend(const operands *with, vec param, vec direction, size_t i, size_t count) {
    store(with->param + i, with->shrink * param - with->rate * direction, count);
}

INLINE void sgd(const operands *with, size_t i, size_t count) {
    real *velocity = with->state[0];
    vec param = load(with->param + i, count);
    vec grad = gradient(with, param, i, count), direction = grad;
    if (velocity)
        direction = blend(velocity + i, with->keep1, with->take1 * grad, count);
    if (with->nesterov)
        direction = with->nesterov_velocity * direction + with->nesterov_grad * grad;
    descend(with, param, direction, i, count);
}

INLINE void rmsprop(const operands *with, size_t i, size_t count) {
    real *mean_square = with->state[0], *mean_grad = with->state[1], *velocity = with->state[2];
    vec param = load(with->param + i, count);
    vec grad = gradient(with, param, i, count);
    vec spread = blend(mean_square + i, with->keep2, with->take2 * (grad * grad), count);
    if (mean_grad) {
        vec mean = blend(mean_grad + i, with->keep2, with->take2 * grad, count);
        spread = at_least(spread - mean * mean, splat(0));
    }
    vec direction = grad / (root(spread + with->eps_inside) + with->eps);
    if (velocity)
        direction = blend(velocity + i, with->keep1, with->take1 * direction, count);
    descend(with, param, direction, i, count);
}

INLINE void adam(const operands *with, size_t i, size_t count) {
    real *max_v = with->state[2];
    vec param = load(with->param + i, count);
    vec grad = gradient(with, param, i, count);
    vec m = blend(with->state[0] + i, with->keep1, with->take1 * grad, count);
    vec v = blend(with->state[1] + i, with->keep2, with->take2 * (grad * grad), count);
    if (max_v) {
        vec peak = load(max_v + i, count);
        v = where(peak != peak, peak, at_least(v, peak));
        store(max_v + i, v, count);
    }
    descend(with, param, m / (root(v) * with->root_scale + with->eps), i, count);
}

INLINE void average(const operands *with, size_t i, size_t count) {
    real *kept = with->state[0];
    vec old = load(with->param + i, count), value = load(with->grad + i, count);
    vec residual = kept ? load(kept + i, count) : splat(0);
    vec move = residual + with->take1 * (value - old - residual), mean = old + move;
    mask extreme = ~(magnitude(mean) < INFINITY) | (with->keep1 == 0);
    if (kept)
        store(kept + i, flush_subnormal(zero_where(extreme, move - (mean - old))), count);
    vec past = zero_where(with->keep1 == 0, with->keep1 * old);
    mean = where(extreme, past + with->take1 * value, mean);
    store(with->param + i, flush_subnormal(mean), count);
}

INLINE void sweep(formula *update, const fdl_scalars *scalars, char *const *arrays, size_t size) {
    const operands with = {
        .param = (real *)arrays[FDL_PARAM],
        .grad = (const real *)arrays[FDL_GRAD],
        .state = {(real *)arrays[FDL_STATE], (real *)arrays[FDL_STATE + 1],
                  (real *)arrays[FDL_STATE + 2]},
        .decays = scalars->weight_decay != 0,
        .nesterov = scalars->nesterov_velocity != 0,
        .grad_scale = splat(scalars->grad_scale),
        .weight_decay = splat(scalars->weight_decay),
        .shrink = splat(scalars->shrink),
        .keep1 = splat(scalars->keep1),
        .take1 = splat(scalars->take1),
        .keep2 = splat(scalars->keep2),
        .take2 = splat(scalars->take2),
        .nesterov_velocity = splat(scalars->nesterov_velocity),
        .nesterov_grad = splat(scalars->nesterov_grad),
        .eps_inside = splat(scalars->eps_inside),
        .root_scale = splat(scalars->root_scale),
        .eps = splat(scalars->eps),
        .rate = splat(scalars->rate),
    };
    /* NumPy aligns to 16 bytes, so without a head most wide stores would straddle two lines. */
    size_t i = smaller(until_aligned(with.param), size);
    if (i)
        update(&with, 0, i);
    for (; i + LANES <= size; i += LANES)
        update(&with, i, LANES);
    if (i < size)
        update(&with, i, size - i);
}

static void update_sgd(const fdl_scalars *scalars, char *const *arrays, size_t size) {
    sweep(sgd, scalars, arrays, size);
}

static void update_rmsprop(const fdl_scalars *scalars, char *const *arrays, size_t size) {
    sweep(rmsprop, scalars, arrays, size);
}

static void update_adam(const fdl_scalars *scalars, char *const *arrays, size_t size) {
    sweep(adam, scalars, arrays, size);
}

static void update_average(const fdl_scalars *scalars, char *const *arrays, size_t size) {
    sweep(average, scalars, arrays, size);
}

/* Independent sums hide the latency of an addition; shallow ones keep rounding errors small. */
enum { CHAINS = 4, DEPTH = 16 };

INLINE void add_square(vec value, vec *squares, vec *peaks) {
    *squares = multiply_add(value, value, *squares);
    *peaks = at_least(magnitude(value), *peaks);
}

/* The sum of (zoom * value)^2, and the largest |zoom * value|. */
INLINE double sum_squares(const real *values, size_t size, real zoom, real *peak) {
    double totals[LANES] = {0};
    vec peaks[CHAINS] = {{0}}, left_out = {0};
    for (size_t i = 0; i < size;) {
        size_t end = smaller(i + DEPTH * CHAINS * LANES, size);
        vec squares[CHAINS] = {{0}};
        for (; i + CHAINS * LANES <= end; i += CHAINS * LANES)
            for (size_t k = 0; k < CHAINS; k++)
                add_square(zoom * load(values + i + k * LANES, LANES), &squares[k], &peaks[k]);
        for (; i < end; i += LANES)
            add_square(zoom * load(values + i, smaller(end - i, LANES)), squares, peaks);
        vec sum = (squares[0] + squares[1]) + (squares[2] + squares[3]);
        /* After an overflow nothing finite was left out, and the total must stay infinite. */
        left_out =
            add_lanes(totals, sum + where(magnitude(left_out) < INFINITY, left_out, splat(0)));
    }
    *peak = largest_lane(at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3])));
    return sum_lanes(totals);
}

static fdl_norm norm(const char *values, size_t size) {
    const real safe = power_of_2(REAL_MAX_EXP / 4);
    real peak, zoom = 1;
    double sum = sum_squares((const real *)values, size, 1, &peak);
    if (isnan(sum))
        return (fdl_norm){NAN, NAN};
    if (peak == 0 || isinf(peak))
        return (fdl_norm){peak, 1};
    if (peak > safe || peak < 1 / safe) { /* Squares may have overflowed or vanished. */
        zoom = reciprocal_power(peak);
        sum = sum_squares((const real *)values, size, zoom, &peak);
    }
    return (fdl_norm){(double)peak / zoom, sum / ((double)peak * peak)};
}

const fdl_optim_loops FDL_TABLE = {
    .update = {[FDL_SGD] = update_sgd,
               [FDL_RMSPROP] = update_rmsprop,
               [FDL_ADAM] = update_adam,
               [FDL_AVERAGE] = update_average},
    .norm = norm,
    .vector_bytes = VECTOR_BYTES,
};
