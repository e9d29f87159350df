/* One dense layer, and everything in it but the product: bias, BatchNorm, activation and dropout.
 *
 * A layer's buffers are unit-major: each unit has one row, with a value for every example in the
 * batch. So vectors run along the batch, and a thread that owns some units needs no other thread
 * for their BatchNorm statistics. Rows are padded with zeros to whole cache lines.
 *
 *   no BatchNorm        output = dropout(activation(product + bias))
 *   BatchNorm before    output = dropout(activation(batchnorm(product)))
 *   BatchNorm after     output = dropout(batchnorm(activation(product + bias)))
 *
 * fastdl/reference/dense.py is the specification. */
#ifndef FDL_LAYER_H
#define FDL_LAYER_H

#include <stdint.h>

#include "dense/product.h"

typedef enum { FDL_IDENTITY, FDL_RELU, FDL_TANH, FDL_SIGMOID } fdl_activation;
typedef enum { FDL_NO_BATCHNORM, FDL_BATCHNORM_BEFORE, FDL_BATCHNORM_AFTER } fdl_batchnorm_place;

/* Positions in a layer's `params` and `grads`. */
enum { FDL_WEIGHTS, FDL_BIAS, FDL_GAMMA, FDL_BETA, FDL_LAYER_PARAMS };

typedef struct {
    size_t inputs, units;
    fdl_activation activation;
    fdl_batchnorm_place batchnorm;
    double eps;
    /* Whether each unit's weights are contiguous. Otherwise each input's weights are. */
    bool weights_by_unit;

    /* The caller's arrays. A parameter that the layer lacks is NULL. Each gradient is laid out like
     * its parameter. */
    char *params[FDL_LAYER_PARAMS], *grads[FDL_LAYER_PARAMS];
    char *running_mean, *running_var;

    /* Unit-major buffers. Backward reads the first two again. */
    char *products; /* Forward leaves BatchNorm's input here. May be the same as `outputs`. */
    char *outputs;
    char *gradients; /* Backward turns the gradient of the outputs into that of the products. */
    /* One value per unit: the batch's mean and biased variance, and 1 / sqrt(variance + eps). */
    char *mean, *var, *inverse_deviation;
} fdl_layer;

/* What a pass over a layer needs to know about the batch. */
typedef struct {
    size_t examples;
    size_t stride; /* Values from one unit's row to the next. */
    bool training; /* BatchNorm uses the batch's statistics, and not the running ones. */
    /* A mask is a hash of the key and the position, so backward can make it again. */
    double dropout;
    uint64_t dropout_key;
} fdl_pass;

typedef struct {
    /* From products to outputs. Returns the sum of the outputs' squares and of the variances, as a
     * bound on both. Examples can be split, at whole cache lines, only without BatchNorm. */
    double (*forward)(const fdl_layer *layer, const fdl_pass *pass, fdl_range units,
                      fdl_range examples);
    /* Writes the gradients of the products, the bias, gamma and beta. Returns their sum of squares.
     */
    double (*backward)(const fdl_layer *layer, const fdl_pass *pass, fdl_range units);
    /* running = decay * running + (1 - decay) * batch, with the unbiased variance. */
    void (*update_running_statistics)(const fdl_layer *layer, size_t examples, double decay,
                                      fdl_range units);
    double (*sum_squares)(const char *values, size_t size);
} fdl_layer_loops;

#endif
