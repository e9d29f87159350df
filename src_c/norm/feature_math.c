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

/* A zoom that brings the square of any finite difference, or of any but 0, into range. */
#define FAR power_of_2(REAL_MAX_EXP * 11 / 16)
/* A mean square below this may have lost digits to underflow. */
#define FAINT power_of_2(-REAL_MAX_EXP * 25 / 32)
/* A deviation or a gain within this factor of 1 leaves its products with gradients in range. */
#define USUAL power_of_2(REAL_MAX_EXP / 8)
#define USUAL_GAIN power_of_2(REAL_MAX_EXP / 2)
/* Subtracting a pivot below this from a finite value cannot overflow. */
#define SAFE_PIVOT power_of_2(REAL_MAX_EXP - REAL_DIGITS - 2)

INLINE real *by_feature(const fdl_group *group, int coefficient) {
    return (real *)group->by_feature[coefficient];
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
        store(by_feature(group, FDL_ZOOM) + feature, splat(1), LANES);
    }
    spread(group, FDL_ZOOM, FDL_PIVOT);
}

/* While summing there are only three zooms, so this is exact, and cheaper than a division. */
INLINE double unzoom(real zoom) {
    return zoom < 1 ? FAR : zoom > 1 ? 1 / FAR : 1;
}

/* The variance is mean_square - drift^2: beyond this, the subtraction magnifies errors 3 times. */
INLINE bool cancels(double drift, double mean_square) {
    return 1.5 * drift * drift > mean_square;
}

static fdl_verdict improve(const fdl_group *group, bool underflowed) {
    real *zoom = by_feature(group, FDL_ZOOM), *pivot = by_feature(group, FDL_PIVOT);
    bool again = false, out_of_range = false;
    for (size_t k = 0; k < group->features; k++) {
        double drift = group->sum[k] / group->count, mean_square = group->dot[k] / group->count;
        real old_zoom = zoom[k];
        if (old_zoom == 1 && !isfinite(mean_square)) {
            zoom[k] = 1 / FAR;
        } else if (old_zoom == 1 && underflowed && mean_square < FAINT && fabs(pivot[k]) < 1) {
            zoom[k] = FAR;
        } else if (cancels(drift, mean_square)) {
            pivot[k] += drift;
            again = true;
        } else if (isfinite(mean_square) && mean_square > 0) {
            out_of_range |= isinf(group->var[k]) || group->var[k] + group->eps < DBL_MIN;
        }
        if (zoom[k] != old_zoom) {
            pivot[k] = isfinite(pivot[k]) ? pivot[k] * zoom[k] : 0;
            again = true;
        }
    }
    spread(group, FDL_ZOOM, FDL_PIVOT);
    return again ? FDL_SUM_AGAIN : out_of_range ? FDL_OUT_OF_RANGE : FDL_SETTLED;
}

static fdl_verdict settle(const fdl_group *shared, bool underflowed) {
    const fdl_group group = *shared;
    const real *zoom = by_feature(&group, FDL_ZOOM), *pivot = by_feature(&group, FDL_PIVOT);
    double share = 1 / group.count, faint = underflowed ? FAINT : 0;
    int64_t suspects = 0;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        double drift = group.sum[k] * share, mean_square = group.dot[k] * share;
        double mean = pivot[k] + drift, back = unzoom(zoom[k]);
        double var = (mean_square - drift * drift) * back * back;
        group.mean[k] = mean * back;
        group.residual[k] = (pivot[k] - mean + drift) * back;
        group.var[k] = var;
        suspects += !(var <= DBL_MAX) | cancels(drift, mean_square) | (mean_square < faint) |
                    (zoom[k] != 1);
    }
    return suspects ? improve(shared, underflowed) : FDL_SETTLED;
}

/* What the pivot, in the data's precision, misses of the mean. */
INLINE double pivot_error(const fdl_group *group, size_t k, real pivot, double back) {
    return group->mean[k] - pivot * back + group->residual[k];
}

INLINE double set_forward(const fdl_group *group, size_t k, double deviation, double zoom) {
    double gain = group->gamma[k] / deviation;
    real pivot = group->mean[k] * zoom;
    by_feature(group, FDL_ZOOM)[k] = zoom;
    by_feature(group, FDL_PIVOT)[k] = pivot;
    by_feature(group, FDL_SCALE)[k] = gain / zoom;
    by_feature(group, FDL_SHIFT)[k] =
        group->beta[k] - pivot_error(group, k, pivot, 1 / zoom) * gain;
    return gain;
}

INLINE bool is_unusual(double mean, double deviation, double gain) {
    int faults = (deviation > USUAL) + (deviation < 1 / USUAL) + (fabs(mean) > SAFE_PIVOT);
    return faults + (fabs(gain) > USUAL_GAIN) + (fabs(gain) < 1 / USUAL_GAIN) * (gain != 0);
}

/* Zooms a feature until d is about its standardized value. */
static void zoom_forward(const fdl_group *group, size_t k) {
    double mean = group->mean[k], deviation = sqrt(group->var[k] + group->eps);
    double size = fmax(deviation, fabs(mean) / SAFE_PIVOT);
    if (!is_unusual(mean, deviation, group->gamma[k] / deviation) || !size || !isfinite(size))
        return;
    double gain = set_forward(group, k, deviation, reciprocal_power(size));
    real *scale = by_feature(group, FDL_SCALE) + k;
    if (isinf(*scale) && isfinite(gain) && !group->var[k]) /* It multiplies only zeros. */
        *scale = copysign(REAL_MAX, gain);
}

static void prepare_forward(fdl_group *shared) {
    const fdl_group group = *shared;
    int64_t unusual = 0;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        double deviation = sqrt(group.var[k] + group.eps);
        unusual += is_unusual(group.mean[k], deviation, set_forward(&group, k, deviation, 1));
    }
    for (size_t k = 0; unusual && k < group.features; k++)
        zoom_forward(shared, k);
    shared->zoomed = unusual;
    spread(shared, FDL_ZOOM, FDL_SHIFT);
}

static void prepare_backward(const fdl_group *shared, bool frozen) {
    const fdl_group group = *shared;
    double share = 1 / group.count;
    INDEPENDENT
    for (size_t k = 0; k < group.features; k++) {
        double back = 1 / by_feature(&group, FDL_ZOOM)[k];
        double error = pivot_error(&group, k, by_feature(&group, FDL_PIVOT)[k], back);
        double r = 1 / sqrt(group.var[k] + group.eps);
        double dgamma = group.dot[k] * (r * back) - group.sum[k] * (r * error);
        double slope = dgamma * share;
        group.dot[k] = dgamma;
        by_feature(&group, FDL_OFFSET)[k] = frozen ? 0 : group.sum[k] * share - error * r * slope;
        by_feature(&group, FDL_SLOPE)[k] = frozen ? 0 : slope * (r * back);
    }
    spread(shared, FDL_OFFSET, FDL_SLOPE);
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
    .settle = settle,
    .prepare_forward = prepare_forward,
    .prepare_backward = prepare_backward,
    .merge = merge,
};
