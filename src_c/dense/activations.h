/* What lies between a dense network's matrix products. All work in place, on rows of `width`. */
#ifndef FDL_DENSE_H
#define FDL_DENSE_H

#include <stddef.h>
#include <stdint.h>

typedef enum { FDL_IDENTITY, FDL_RELU, FDL_TANH, FDL_SIGMOID } fdl_activation_kind;
typedef enum { FDL_SOFTMAX, FDL_BINARY, FDL_SQUARED, FDL_POISSON } fdl_loss_kind;

enum { FDL_MAX_BIAS_COLUMNS = 512 };

/* h = dropout(activation(z + bias)). The mask is a hash of key and position, and is not stored. */
typedef struct {
    fdl_activation_kind kind;
    char *values;   /* z, which becomes h. */
    char *gradient; /* dh, which becomes dz. */
    char *bias;     /* The bias in forward, and its gradient in backward. May be NULL. */
    size_t rows, width;
    double dropout;
    uint64_t key;
} fdl_activation;

/* A loss call returns the sum of weight * scale * loss over its rows, and overwrites the outputs
 * with the gradient of that sum. */
typedef struct {
    fdl_loss_kind kind;
    char *outputs;
    /* For softmax, an int64 label in range per row, or NULL to leave probabilities. */
    const char *targets;
    const char *weights; /* Per row; may be NULL. */
    size_t width;
    double scale;
    /* For standardized targets, one value per column; otherwise NULL. fastdl/dense/loss.py derives
     * them. The Poisson mean is exp(gain * output), and its gradient is that of loss / gain^2.
     * Each column's loss is reported times its unit, which the gradient does not include. */
    const char *gains;
    const double *units;
} fdl_loss;

typedef struct {
    void (*activate)(const fdl_activation *job, size_t first_row, size_t end_row);
    /* At most FDL_MAX_BIAS_COLUMNS columns. */
    void (*backward)(const fdl_activation *job, size_t first_column, size_t end_column);
    double (*loss)(const fdl_loss *job, size_t first_row, size_t end_row);
} fdl_dense_loops;

#endif
