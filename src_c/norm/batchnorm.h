/* BatchNorm on an array seen, in memory order, as (rows, features, run).
 *
 * Loops work on the centred value d = x * zoom - pivot. The pivot is near the feature's mean, so
 * sums of d keep their digits; zoom is 1, or a power of 2 that keeps d * d in range.
 *
 *   forward    y  = d * scale + shift
 *   backward   dx = (dy - offset - d * slope) * scale * zoom
 *
 * Long runs are walked along, one feature to a vector. Short ones would waste lanes, so then each
 * column of the array gets a lane and its own copy of its feature's coefficients, and `fold`
 * narrow rows count as one wide one. */
#ifndef FDL_BATCHNORM_H
#define FDL_BATCHNORM_H

#include <stdbool.h>
#include <stddef.h>

enum { FDL_ZOOM, FDL_PIVOT, FDL_SCALE, FDL_SHIFT, FDL_OFFSET, FDL_SLOPE, FDL_COEFFICIENTS };

enum {
    FDL_MAX_COLUMNS = 1024,   /* features * run * fold, in a group walked by columns */
    FDL_MAX_RUN_FEATURES = 64 /* in a group walked along runs */
};

/* Neighbouring features that are handled together. */
typedef struct {
    size_t features, run;
    size_t fold; /* 0 to walk along runs. */
    size_t row_stride;
    double count, eps; /* Values per feature. */
    bool relu, streaming;
    bool zoomed; /* Whether any zoom is not 1. Set by prepare_forward. */
    /* One per feature. The mean is mean + residual, to twice float64's digits. */
    double *gamma, *beta, *mean, *residual, *var, *sum, *dot;
    /* In the data's precision, with a vector of room past their ends, where the columns start
     * again. They are the same arrays where columns are features, and along runs. */
    char *by_feature[FDL_COEFFICIENTS], *by_column[FDL_COEFFICIENTS];
} fdl_group;

/* Some rows of a group. Along runs, it may hold only `length` values of each run. */
typedef struct {
    const char *x, *dy; /* dy is NULL going forward. */
    char *out;          /* May be x or dy. */
    size_t rows, length;
} fdl_block;

/* Passes over the data. */
typedef struct {
    /* Per feature, the sums of w and of w * d: w is d going forward, and dy going backward. */
    void (*sums)(const fdl_group *group, const fdl_block *block, double *sum, double *dot);
    /* Writes y or dx. */
    void (*apply)(const fdl_group *group, const fdl_block *block);
} fdl_batchnorm_loops;

typedef enum { FDL_SETTLED, FDL_SUM_AGAIN, FDL_OUT_OF_RANGE } fdl_verdict;

/* Arithmetic on one number per feature, between the passes. */
typedef struct {
    /* Sets pivots to the means of the values at `offsets` from each feature's first. */
    void (*guess_pivots)(const fdl_group *group, const char *x, const size_t *offsets,
                         size_t count);
    /* Turns sums into statistics. Where those lost digits, it improves pivot or zoom as well. */
    fdl_verdict (*settle)(const fdl_group *group, bool underflowed);
    /* Turns statistics, gamma and beta into the forward coefficients. */
    void (*prepare_forward)(fdl_group *group);
    /* Turns sum into dbeta and dot into dgamma, and those into offset and slope. */
    void (*prepare_backward)(const fdl_group *group, bool frozen);
    /* Adds `count` arrays of `size` totals, laid end to end, pairwise into the first. */
    void (*merge)(double *totals, size_t size, size_t count);
} fdl_feature_loops;

#endif
