/* BatchNorm on an array seen, in memory order, as (rows, features, run).
 *
 * An (N, C, H, W) array has N rows, C features and runs of H * W values. An (N, C) array, or a
 * channels-last one, has runs of 1. x, y, dy and dx all have this shape. The statistics, gamma,
 * beta, their gradients and the coefficients below have shape (features,).
 *
 * The loops work on the centred value d = x * prescale - pivot. The pivot is near the feature's
 * mean, so that sums of d keep their digits. The prescale is 1, or a power of 2 that keeps d * d
 * in range. Each direction reads the data twice:
 *
 *                 forward                        backward
 *   first pass    sums d and d * d               sums dy and dy * d
 *   per feature   mean, var -> scale, shift      dbeta, dgamma -> offset, slope
 *   second pass   y = d * scale + shift          dx = (dy - offset - d * slope) * gain
 *   if frozen     has no first pass              dx = dy * gain
 *
 * Here gain = scale * prescale = gamma / sqrt(var + eps). Forward saves mean, residual, var, gamma
 * and beta. Backward rebuilds forward's coefficients from them, and reads x again for d and for
 * the ReLU's mask.
 *
 * There are two ways to vectorize. Long runs are read "along runs": all lanes of a vector hold
 * values of one feature. Short runs would waste lanes, so they are read "by columns": the array is
 * taken as a matrix with features * run columns, and each column gets a lane and its own copy of
 * its feature's coefficients. If that matrix is narrow, `fold` of its rows count as one row. */
#ifndef FDL_BATCHNORM_H
#define FDL_BATCHNORM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { FDL_PRESCALE, FDL_PIVOT, FDL_SCALE, FDL_SHIFT, FDL_OFFSET, FDL_SLOPE, FDL_COEFFICIENTS };

enum {
    FDL_MAX_COLUMNS = 1024,   /* The most features * run * fold in a group read by columns. */
    FDL_MAX_RUN_FEATURES = 64 /* The most features in a group read along runs. */
};

/* Neighbouring features that are handled together. */
typedef struct {
    size_t features, run;
    size_t fold; /* How many rows count as one, or 0 to read along runs. */
    size_t row_stride;
    double count; /* Values per feature. */
    double eps;
    bool frozen;    /* Whether the statistics are given, and not taken from the batch. */
    bool relu;      /* Whether y is max(y, 0). */
    bool streaming; /* Whether the output bypasses the caches. */
    bool checksum;  /* Whether to take a checksum of x. */
    bool unusual;   /* Whether any prescale may differ from 1. Set by prepare_forward. */
    /* One number per feature. The exact mean is mean + residual. */
    double *gamma, *beta, *mean, *residual, *var, *sum, *dot;
    /* Not 0 for each feature whose numbers are too extreme for the data's precision. The loops give
     * it meaningless results, which the driver replaces. It is as wide as a double so that the
     * loops that set it vectorize. */
    int64_t *extreme;
    /* The coefficients, in the data's precision. Each array has room for a vector past its end,
     * which repeats the first columns. by_column and by_feature are the same arrays if each feature
     * is one column, or if the group is read along runs. */
    char *by_feature[FDL_COEFFICIENTS], *by_column[FDL_COEFFICIENTS];
} fdl_group;

/* Some rows of a group. Along runs, it may hold only `length` values of each run. */
typedef struct {
    const char *x, *dy; /* dy is NULL in the forward direction. */
    char *out;          /* May be x or dy. */
    size_t rows, length;
} fdl_block;

/* The passes over the data. If the group asks for it, forward's second pass and backward's first
 * return the checksum of the block's x. Otherwise they return 0. */
typedef struct {
    /* The first pass. It sets one sum and one dot product per feature. */
    uint32_t (*sum)(const fdl_group *group, const fdl_block *block, double *sum, double *dot);
    /* The second pass. It writes y or dx. */
    uint32_t (*write)(const fdl_group *group, const fdl_block *block);
} fdl_batchnorm_loops;

typedef enum { FDL_ACCURATE, FDL_SUM_AGAIN, FDL_OUT_OF_RANGE } fdl_statistics_status;

/* Arithmetic on one number per feature, between the passes. */
typedef struct {
    /* Sets each pivot to the mean of the values at `offsets` from the feature's first value. */
    void (*guess_pivots)(const fdl_group *group, const char *x, const size_t *offsets,
                         size_t count);
    /* Turns the sums into statistics. Where the sums lost digits, it adjusts the pivot or the
     * prescale and asks for new sums. */
    fdl_statistics_status (*finalize_statistics)(const fdl_group *group, bool sums_underflowed);
    /* Turns the statistics, gamma and beta into forward's coefficients. Returns whether any
     * feature is extreme. */
    bool (*prepare_forward)(fdl_group *group);
    /* Turns sum into dbeta and dot into dgamma, and those into offset and slope. Returns whether
     * any feature is extreme, in either direction. */
    bool (*prepare_backward)(const fdl_group *group, bool sums_overflowed);
    /* Adds `count` arrays of `size` totals, laid end to end, pairwise into the first. */
    void (*merge)(double *totals, size_t size, size_t count);
} fdl_feature_loops;

#endif
