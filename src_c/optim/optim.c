/* Each formula keeps the order of operations of fastdl/reference/optim.py, which it equals bit for
 * bit. Options are scalars or loop-invariant branches, never copies of a formula. */
#include "optim/optim.h"

#include "simd/shuffle.h"

typedef struct {
    unaligned_real *param, *state[FDL_STATE_SLOTS];
    const unaligned_real *grad;
    bool decays, nesterov;
    vec grad_scale, weight_decay, shrink, decay1, weight1, decay2, weight2;
    vec nesterov_velocity, nesterov_grad, eps_inside, root_scale, eps, rate;
} arguments;

/* Updates `count` values from index `i` on. */
typedef void formula(const arguments *args, size_t i, size_t count);

/* Decaying state would otherwise stick at a subnormal, which many CPUs handle slowly. */
INLINE vec flush_subnormal(vec value) {
    return zero_where(magnitude(value) < REAL_MIN, value);
}

/* state = decay * state + addend */
INLINE vec accumulate(unaligned_real *state, vec decay, vec addend, size_t count) {
    vec value = flush_subnormal(decay * load(state, count) + addend);
    store(state, value, count);
    return value;
}

/* The gradient after clipping and coupled weight decay. */
INLINE vec gradient(const arguments *args, vec param, size_t i, size_t count) {
    vec grad = args->grad_scale * load(args->grad + i, count);
    return args->decays ? grad + args->weight_decay * param : grad;
}

INLINE void descend(const arguments *args, vec param, vec direction, size_t i, size_t count) {
    store(args->param + i, args->shrink * param - args->rate * direction, count);
}

INLINE void sgd(const arguments *args, size_t i, size_t count) {
    unaligned_real *velocity = args->state[0];
    vec param = load(args->param + i, count);
    vec grad = gradient(args, param, i, count), direction = grad;
    if (velocity)
        direction = accumulate(velocity + i, args->decay1, args->weight1 * grad, count);
    if (args->nesterov)
        direction = args->nesterov_velocity * direction + args->nesterov_grad * grad;
    descend(args, param, direction, i, count);
}

INLINE void rmsprop(const arguments *args, size_t i, size_t count) {
    unaligned_real *mean_square = args->state[0];
    unaligned_real *mean_grad = args->state[1];
    unaligned_real *velocity = args->state[2];
    vec param = load(args->param + i, count);
    vec grad = gradient(args, param, i, count);
    vec second_moment =
        accumulate(mean_square + i, args->decay2, args->weight2 * (grad * grad), count);
    if (mean_grad) {
        vec mean = accumulate(mean_grad + i, args->decay2, args->weight2 * grad, count);
        second_moment = at_least(second_moment - mean * mean, splat(0));
    }
    vec direction = grad / (root(second_moment + args->eps_inside) + args->eps);
    if (velocity)
        direction = accumulate(velocity + i, args->decay1, args->weight1 * direction, count);
    descend(args, param, direction, i, count);
}

INLINE void adam(const arguments *args, size_t i, size_t count) {
    unaligned_real *max_v = args->state[2];
    vec param = load(args->param + i, count);
    vec grad = gradient(args, param, i, count);
    vec m = accumulate(args->state[0] + i, args->decay1, args->weight1 * grad, count);
    vec v = accumulate(args->state[1] + i, args->decay2, args->weight2 * (grad * grad), count);
    if (max_v) {
        vec peak = load(max_v + i, count);
        /* A NaN in either stays, as with np.maximum. */
        v = where(peak != peak, peak, at_least(v, peak));
        store(max_v + i, v, count);
    }
    descend(args, param, m / (root(v) * args->root_scale + args->eps), i, count);
}

INLINE void average(const arguments *args, size_t i, size_t count) {
    unaligned_real *residuals = args->state[0];
    vec old = load(args->param + i, count), value = load(args->grad + i, count);
    vec mean = args->weight1 * value, residual = splat(0);
    if (args->decay1[0] != 0) { /* Otherwise the old average must not count, even if it is NaN. */
        /* Adding a difference keeps a constant exact, and lets the residual record the rounding. */
        if (residuals)
            residual = load(residuals + i, count);
        vec move = residual + args->weight1 * (value - old - residual);
        vec moved = old + move;
        /* The difference can overflow where the weighted sum does not. */
        mask finite = magnitude(moved) < INFINITY;
        residual = where(finite, move - (moved - old), splat(0));
        mean = where(finite, moved, args->decay1 * old + mean);
    }
    if (residuals)
        store(residuals + i, flush_subnormal(residual), count);
    store(args->param + i, flush_subnormal(mean), count);
}

INLINE void sweep(formula *update, const fdl_scalars *scalars, char *const *arrays, size_t size) {
    const arguments args = {
        .param = (unaligned_real *)arrays[FDL_PARAM],
        .grad = (const unaligned_real *)arrays[FDL_GRAD],
        .state = {(unaligned_real *)arrays[FDL_STATE], (unaligned_real *)arrays[FDL_STATE + 1],
                  (unaligned_real *)arrays[FDL_STATE + 2]},
        .decays = scalars->weight_decay != 0,
        .nesterov = scalars->nesterov_velocity != 0,
        .grad_scale = splat(scalars->grad_scale),
        .weight_decay = splat(scalars->weight_decay),
        .shrink = splat(scalars->shrink),
        .decay1 = splat(scalars->decay1),
        .weight1 = splat(scalars->weight1),
        .decay2 = splat(scalars->decay2),
        .weight2 = splat(scalars->weight2),
        .nesterov_velocity = splat(scalars->nesterov_velocity),
        .nesterov_grad = splat(scalars->nesterov_grad),
        .eps_inside = splat(scalars->eps_inside),
        .root_scale = splat(scalars->root_scale),
        .eps = splat(scalars->eps),
        .rate = splat(scalars->rate),
    };
    /* A partial first vector aligns the rest, so that stores do not straddle two cache lines. It
     * follows the state, which has more arrays than the parameter and is more often aligned. */
    size_t i = smaller(until_aligned(args.state[0] ? args.state[0] : args.param), size);
    if (i)
        update(&args, 0, i);
    for (; i + LANES <= size; i += LANES)
        update(&args, i, LANES);
    if (i < size)
        update(&args, i, size - i);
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

/* Independent sums hide the latency of an addition. There is one for each value of 4 cache lines,
 * so that the norm has the same bits on every vector width. SSE2 rounds differently in any case,
 * and has too few registers for that many. Each sum takes only DEPTH terms before it is added to
 * the float64 totals, which keeps rounding errors small. */
enum {
    GROUPS = 4,
    GROUP_VECTORS = HAS_FUSED_MULTIPLY_ADD ? LINE_VECTORS : 1,
    GROUP_VALUES = GROUP_VECTORS * LANES,
    DEPTH = 16,
};

typedef struct {
    vec squares[GROUP_VECTORS], peaks;
} group_sums;

/* Takes the group of values at `first`. Any at or past `size` count as 0. */
INLINE void add_group(group_sums *sums, const unaligned_real *values, size_t first, size_t size,
                      real prescale) {
    UNROLL
    for (size_t part = 0; part < GROUP_VECTORS; part++) {
        vec value = prescale * load_within(values, first + part * LANES, size);
        sums->squares[part] = multiply_add(value, value, sums->squares[part]);
        sums->peaks = at_least(magnitude(value), sums->peaks);
    }
}

/* The sum of (prescale * value)^2, and the largest |prescale * value|. */
INLINE double sum_squares(const unaligned_real *values, size_t size, real prescale, real *peak) {
    double totals[GROUP_VALUES] = {0};
    vec peaks = {0}, rounding_errors[GROUP_VECTORS] = {{0}};
    for (size_t i = 0; i < size;) {
        size_t end = smaller(i + DEPTH * GROUPS * GROUP_VALUES, size);
        group_sums sums[GROUPS] = {0};
        for (; i + GROUPS * GROUP_VALUES <= end; i += GROUPS * GROUP_VALUES) {
            UNROLL
            for (size_t k = 0; k < GROUPS; k++)
                add_group(&sums[k], values + i + k * GROUP_VALUES, 0, GROUP_VALUES, prescale);
        }
        for (; i < end; i += GROUP_VALUES)
            add_group(&sums[0], values, i, end, prescale);
        UNROLL
        for (size_t part = 0; part < GROUP_VECTORS; part++) {
            vec sum = (sums[0].squares[part] + sums[1].squares[part]) +
                      (sums[2].squares[part] + sums[3].squares[part]);
            /* After an overflow the error is not finite, and would turn the total into NaN. */
            vec error = rounding_errors[part];
            error = where(magnitude(error) < INFINITY, error, splat(0));
            rounding_errors[part] = add_lanes(totals + part * LANES, sum + error);
        }
        peaks = at_least(peaks, at_least(at_least(sums[0].peaks, sums[1].peaks),
                                         at_least(sums[2].peaks, sums[3].peaks)));
    }
    *peak = largest_lane(peaks);
    return sum_pairwise(totals, GROUP_VALUES);
}

static fdl_norm norm(const char *values, size_t size) {
    const real safe_peak = power_of_2(REAL_MAX_EXP / 4);
    real peak, prescale = 1;
    double sum = sum_squares((const unaligned_real *)values, size, 1, &peak);
    if (isnan(sum))
        return (fdl_norm){NAN, NAN};
    if (peak == 0 || isinf(peak))
        return (fdl_norm){peak, 1};
    if (peak > safe_peak || peak < 1 / safe_peak) { /* Squares may have overflowed or vanished. */
        prescale = reciprocal_power(peak);
        sum = sum_squares((const unaligned_real *)values, size, prescale, &peak);
    }
    return (fdl_norm){(double)peak / prescale, sum / ((double)peak * peak)};
}

const fdl_optim_loops FDL_TABLE = {
    .update = {[FDL_SGD] = update_sgd,
               [FDL_RMSPROP] = update_rmsprop,
               [FDL_ADAM] = update_adam,
               [FDL_AVERAGE] = update_average},
    .norm = norm,
    .vector_bytes = VECTOR_BYTES,
};
