/* BatchNorm's arithmetic on one number per feature, in float64. With few rows it costs as much as
 * the passes over the data, so it too is compiled per ISA, in loops that compilers vectorize. */
#include "norm/batchnorm.h"

#include "simd/simd.h"

/* The arrays of a group do not overlap, but there are too many for a compiler to test that. */
#ifdef __clang__
#    define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#    define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* Conditions in those loops are joined with | and &, because || and && would branch. */
#ifdef __clang__
#    pragma clang diagnostic ignored "-Wbitwise-instead-of-logical"
#endif

/* Multiplying or dividing by this brings the square of any finite difference but 0 into range. */
#define LARGE_PRESCALE power_of_2(REAL_MAX_EXP * 11 / 16)
/* A mean square below this may have lost digits to underflow. */
#define MIN_MEAN_SQUARE power_of_2(-REAL_MAX_EXP * 25 / 32)
/* A deviation or a gain within these factors of 1 needs no prescale. */
#define DEVIATION_LIMIT power_of_2(REAL_MAX_EXP / 8)
#define GAIN_LIMIT power_of_2(REAL_MAX_EXP / 2)
/* Adding a number up to this to a finite value cannot overflow. */
#define MAX_ADDEND power_of_2(REAL_MAX_EXP - REAL_DIGITS - 2)

INLINE real *by_feature(const fdl_group *group, int coefficient) {
    return (real *)group->by_feature[coefficient];
}

/* Unlike fmax, this vectorizes. It returns b if either is NaN. */
INLINE double larger_of(double a, double b) {
    return a > b ? a : b;
}

/* Gives each column a copy of its feature's coefficients, from `first` to `last`. */
static void spread(const fdl_group *group, int first, int last) {
    size_t features = group->features, run = group->run, width = features * run;
    size_t needed = width * group->fold + LANES;
    for (int k = first; k <= last && group->fold; k++) {
        const real *values = by_feature(group, k);
        real *to = (real *)group->by_column[k];
        if (run > 1) /* Each store runs over into the next feature, which overwrites the excess. */
            for (size_t feature = 0; feature < features; feature++)
                for (size_t i = 0; i < run; i += LANES)
                    store(to + feature * run + i, splat(values[feature]), LANES);
        else if (to != values)
            memcpy(to, values, width * sizeof *to);
        for (size_t filled = width; filled < needed; filled *= 2)
            memcpy(to + filled, to, smaller(filled, needed - filled) * sizeof *to);
    }
}

/* Reads one value from each of `count` features. */
INLINE vec load_across(const real *x, size_t run, size_t count) {
    if (run == 1)
        return count == LANES ? load(x, LANES) : load(x, count);
    vec values = {0};
    for (size_t lane = 0; lane < LANES; lane++)
        values[lane] = x[smaller(lane, count - 1) * run];
    return values;
}

/* Statistics */

static void guess_pivots(const fdl_group *group, const char *data, const size_t *offsets,
                         size_t count) {
    for (size_t feature = 0; feature < group->features; feature += LANES) {
        const real *x = (const real *)data + feature * group->run;
        size_t lanes = smaller(group->features - feature, LANES);
        /* Differences from one sample make the pivot of a constant feature exact. */
        vec first = load_across(x + offsets[0], group->run, lanes), sum = {0};
        for (size_t k = 1; k < count; k++)
            sum += load_across(x + offsets[k], group->run, lanes) - first;
        store(by_feature(group, FDL_PIVOT) + feature, first + sum / (real)count, LANES);
        store(by_feature(group, FDL_PRESCALE) + feature, splat(1), LANES);
    }
    spread(group, FDL_PRESCALE, FDL_PIVOT);
}

/* 1 / prescale, without a division: the statistics use only three prescales. */
INLINE double inverse_of(real prescale) {
    return prescale < 1 ? LARGE_PRESCALE : prescale > 1 ? 1 / LARGE_PRESCALE : 1;
}

/* The variance is mean_square - mean_d^2. Here that subtraction magnifies errors over 3 times. */
INLINE bool pivot_is_poor(double mean_d, double mean_square) {
    return 1.5 * mean_d * mean_d > mean_square;
}

static fdl_statistics_status adjust_pivots(const fdl_group *group, bool sums_underflowed) {
    real *prescale = by_feature(group, FDL_PRESCALE), *pivot = by_feature(group, FDL_PIVOT);
    bool sum_again = false, out_of_range = false;
    for (size_t k = 0; k < group->features; k++) {
        double mean_d = group->sum[k] / group->count, mean_square = group->dot[k] / group->count;
        bool too_small = sums_underflowed && mean_square < MIN_MEAN_SQUARE && fabs(pivot[k]) < 1;
        real old_prescale = prescale[k];
        if (old_prescale == 1 && !isfinite(mean_square)) {
            prescale[k] = 1 / LARGE_PRESCALE;
        } else if (old_prescale == 1 && too_small) {
            prescale[k] = LARGE_PRESCALE;
        } else if (pivot_is_poor(mean_d, mean_square)) {
            pivot[k] += mean_d;
            sum_again = true;
        } else if (isfinite(mean_square) && mean_square > 0) {
            out_of_range |= isinf(group->var[k]) || group->var[k] + group->eps < DBL_MIN;
        }
        if (prescale[k] != old_prescale) {
            pivot[k] = isfinite(pivot[k]) ? pivot[k] * prescale[k] : 0;
            sum_again = true;
        }
    }
    spread(group, FDL_PRESCALE, FDL_PIVOT);
    return sum_again ? FDL_SUM_AGAIN : out_of_range ? FDL_OUT_OF_RANGE : FDL_ACCURATE;
}

static fdl_statistics_status finalize_statistics(const fdl_group *shared, bool sums_underflowed) {
    const fdl_group group = *shared; /* The compiler knows that no store changes a local copy. */
    const real *prescale = by_feature(&group, FDL_PRESCALE), *pivot = by_feature(&group, FDL_PIVOT);
    double per_value = 1 / group.count;
    double min_mean_square = sums_underflowed ? MIN_MEAN_SQUARE : 0;
    int64_t doubtful = 0;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        double mean_d = group.sum[k] * per_value, mean_square = group.dot[k] * per_value;
        double mean = pivot[k] + mean_d, unscale = inverse_of(prescale[k]);
        double var = (mean_square - mean_d * mean_d) * unscale * unscale;
        group.mean[k] = mean * unscale;
        group.residual[k] = (pivot[k] - mean + mean_d) * unscale;
        group.var[k] = var;
        doubtful += !(var <= DBL_MAX) | pivot_is_poor(mean_d, mean_square) |
                    (mean_square < min_mean_square) | (prescale[k] != 1);
    }
    return doubtful ? adjust_pivots(shared, sums_underflowed) : FDL_ACCURATE;
}

/* Forward's coefficients */

/* The mean minus the pivot, which has only the data's precision. */
INLINE double pivot_error(const fdl_group *group, size_t k, real pivot, double unscale) {
    return group->mean[k] - pivot * unscale + group->residual[k];
}

/* Returns the shift, before it is rounded. */
INLINE double set_forward(const fdl_group *group, size_t k, double gain, double prescale) {
    real pivot = group->mean[k] * prescale;
    double shift = group->beta[k] - pivot_error(group, k, pivot, 1 / prescale) * gain;
    by_feature(group, FDL_PRESCALE)[k] = prescale;
    by_feature(group, FDL_PIVOT)[k] = pivot;
    by_feature(group, FDL_SCALE)[k] = gain / prescale;
    by_feature(group, FDL_SHIFT)[k] = shift;
    return shift;
}

/* A quick test that passes every ordinary feature. */
INLINE bool is_unusual(const fdl_group *group, size_t k, double deviation, double gain,
                       double shift) {
    return (deviation > DEVIATION_LIMIT) | (deviation < 1 / DEVIATION_LIMIT) |
           (fabs(gain) > GAIN_LIMIT) | ((fabs(gain) < 1 / GAIN_LIMIT) & (group->gamma[k] != 0)) |
           (fabs(group->mean[k]) > MAX_ADDEND) | !(fabs(shift) <= MAX_ADDEND);
}

/* Prescales a feature until d is about its standardized value. Returns whether it is extreme: that
 * is, whether even so a step on the way to y can leave the range of the data's precision. */
static bool prescale_feature(const fdl_group *group, size_t k) {
    double deviation = sqrt(group->var[k] + group->eps);
    if (isnan(deviation)) /* y is NaN in any precision. */
        return false;
    double size = fmax(deviation, fabs(group->mean[k]) / MAX_ADDEND);
    if (deviation == 0 || isinf(size))
        return true;
    double gain = group->gamma[k] / deviation;
    double prescale = reciprocal_power(size);
    if (group->frozen) /* x can lie any number of deviations away, so enlarging it may overflow. */
        prescale = fmin(prescale, 1);
    double shift = set_forward(group, k, gain, prescale);
    real pivot = by_feature(group, FDL_PIVOT)[k], scale = by_feature(group, FDL_SCALE)[k];
    bool scale_vanishes = group->gamma[k] != 0 && (scale == 0 || fabs(gain) < DBL_MIN);
    return isinf(scale) || scale_vanishes || fabs(pivot) > MAX_ADDEND || fabs(shift) > MAX_ADDEND ||
           isinf(group->beta[k]);
}

static bool prepare_forward(fdl_group *shared) {
    const fdl_group group = *shared;
    int64_t any_unusual = 0;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        double deviation = sqrt(group.var[k] + group.eps);
        double gain = group.gamma[k] / deviation;
        double shift = set_forward(&group, k, gain, 1);
        group.extreme[k] = is_unusual(&group, k, deviation, gain, shift);
        any_unusual |= group.extreme[k];
    }
    bool any_extreme = false;
    shared->unusual = any_unusual;
    for (size_t k = 0; any_unusual && k < group.features; k++)
        if (group.extreme[k]) {
            group.extreme[k] = prescale_feature(shared, k);
            any_extreme |= group.extreme[k];
        }
    spread(shared, FDL_PRESCALE, FDL_SHIFT);
    return any_extreme;
}

/* Backward's coefficients */

/* What decides whether a feature's gradients can be computed in the data's precision. */
typedef struct {
    double dy;        /* The larger of |dbeta| and |dgamma|, per value. */
    double inverse_d; /* 1 / the deviation of d. */
    double gain, gamma;
} magnitudes;

/* Whether a term of dx can overflow. No standardized value exceeds the square root of the count. */
INLINE bool dx_may_overflow(magnitudes of, double root_count) {
    double largest_term = of.dy * (1 + root_count) * larger_of(of.gain, 1);
    return (largest_term > MAX_ADDEND) | (of.dy * of.inverse_d > MAX_ADDEND);
}

/* Whether the products dy * d, or the slope, are subnormal. Sums of exactly 0 come from a dy of 0,
 * unless d is so small that all of the products may have vanished. */
INLINE bool loses_digits(magnitudes of) {
    bool subnormal = (of.dy < REAL_MIN * of.inverse_d) | (of.dy * of.inverse_d < REAL_MIN);
    return subnormal & ((of.dy != 0) | (of.inverse_d > DEVIATION_LIMIT));
}

INLINE bool gain_is_out_of_range(magnitudes of) {
    return (of.gain > REAL_MAX) | ((of.gain < REAL_MIN) & (of.gamma >= REAL_MIN));
}

/* Replaces dot with dgamma, and sets the offset and the slope. Returns 1 / the deviation of d. */
INLINE double set_backward(const fdl_group *group, size_t k, double unscale) {
    double per_value = 1 / group->count;
    double error = pivot_error(group, k, by_feature(group, FDL_PIVOT)[k], unscale);
    double r = 1 / sqrt(group->var[k] + group->eps);
    double dbeta = group->sum[k];
    double dgamma = group->dot[k] * (r * unscale) - dbeta * (r * error);
    double slope = dgamma * per_value;
    group->dot[k] = dgamma;
    by_feature(group, FDL_OFFSET)[k] = dbeta * per_value - error * r * slope;
    by_feature(group, FDL_SLOPE)[k] = slope * (r * unscale);
    return r * unscale;
}

/* Sets the coefficients and marks the extreme features. Returns whether there are any. */
static bool set_and_check_backward(const fdl_group *shared, bool sums_overflowed) {
    const fdl_group group = *shared;
    const real *prescale = by_feature(&group, FDL_PRESCALE), *scale = by_feature(&group, FDL_SCALE);
    double per_value = 1 / group.count, root_count = sqrt(group.count);
    int64_t any_extreme = 0, overflowed = sums_overflowed;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        int64_t sums_are_finite = (fabs(group.sum[k]) <= DBL_MAX) & (fabs(group.dot[k]) <= DBL_MAX);
        double inverse_d = set_backward(&group, k, 1 / prescale[k]);
        double dbeta = fabs(group.sum[k]), dgamma = fabs(group.dot[k]);
        magnitudes of = {
            .dy = larger_of(dbeta, dgamma) * per_value,
            .inverse_d = inverse_d,
            .gain = fabs((double)scale[k] * prescale[k]),
            .gamma = fabs(group.gamma[k]),
        };
        int64_t out_of_range =
            !(dgamma <= REAL_MAX) | dx_may_overflow(of, root_count) | loses_digits(of);
        /* If the sums are not finite and nothing overflowed, then x or dy is itself not finite, and
         * more range would not help. */
        group.extreme[k] |= sums_are_finite ? out_of_range : overflowed;
        group.extreme[k] |= gain_is_out_of_range(of);
        any_extreme |= group.extreme[k];
    }
    return any_extreme;
}

/* A quick test. Such sums pass all the checks above, if no feature is unusual. */
static bool sums_are_ordinary(const fdl_group *group) {
    double least = group->count * REAL_MIN * DEVIATION_LIMIT * DEVIATION_LIMIT;
    double most = sqrt(group->count) * MAX_ADDEND / GAIN_LIMIT / DEVIATION_LIMIT / 4;
    int64_t any_outside = 0;
    for (size_t k = 0; k < group->features; k++) {
        double size = fabs(group->sum[k]) + fabs(group->dot[k]);
        any_outside |= ((size < least) & (size != 0)) | !(size <= most);
    }
    return !any_outside;
}

static bool prepare_backward(const fdl_group *shared, bool sums_overflowed) {
    const fdl_group group = *shared;
    bool any_extreme = false;
    if (group.unusual || !sums_are_ordinary(shared)) {
        any_extreme = set_and_check_backward(shared, sums_overflowed);
    } else {
        INDEPENDENT
        for (size_t k = 0; k < group.features; k++)
            set_backward(&group, k, 1);
    }
    spread(shared, FDL_OFFSET, FDL_SLOPE);
    return any_extreme;
}

static void merge(double *totals, size_t size, size_t count) {
    for (; count > 1; count -= count / 2) {
        const double *upper = totals + (count - count / 2) * size;
        INDEPENDENT
        for (size_t k = 0; k < count / 2 * size; k++)
            totals[k] += upper[k];
    }
}

const fdl_feature_loops FDL_TABLE = {
    .guess_pivots = guess_pivots,
    .finalize_statistics = finalize_statistics,
    .prepare_forward = prepare_forward,
    .prepare_backward = prepare_backward,
    .merge = merge,
};
