/* Losses and predictions, from the last layer's unit-major outputs z. */
#ifndef FDL_LOSS_H
#define FDL_LOSS_H

#include "dense/inputs.h"
#include "dense/layer.h"

typedef enum { FDL_SOFTMAX, FDL_BINARY, FDL_SQUARED, FDL_POISSON } fdl_loss_kind;

/* A loss, and the targets of a whole data set. */
typedef struct {
    fdl_loss_kind kind;
    /* For softmax, an int64 class per row. Otherwise a C-ordered row of values per row. */
    const char *targets;
    const char *weights; /* One per row, or NULL. */
    /* For standardized targets, one value per output; otherwise NULL. fastdl/dense/loss.py derives
     * them. The Poisson mean is exp(gain * z), and its gradient is that of loss / gain^2. Each
     * output's loss is multiplied by its entry in `units`, but its gradient is not. */
    const char *gains;
    const double *units;
} fdl_loss;

/* Where a prediction goes, with an entry per row of the data set. Each may be NULL. */
typedef struct {
    char *values; /* C-ordered rows: probabilities for the two cross-entropies, and otherwise z. */
    int64_t *classes; /* The position of the largest z. */
    double *losses;   /* Each row's loss times its weight. */
} fdl_predictions;

typedef struct {
    /* `examples` starts at a multiple of the values in a cache line. This stores each one's weight
     * * loss in `losses`, and the gradient of scale * weight * loss in the layer's gradients. */
    void (*differentiate)(const fdl_loss *loss, const fdl_layer *last, size_t stride,
                          fdl_batch batch, fdl_range examples, double scale, double *losses);
    /* Writes the values and the classes of a batch of consecutive rows, and overwrites z. Returns
     * the first example whose z is not finite, or the size of the batch if there is none. */
    size_t (*predict)(fdl_loss_kind kind, const fdl_layer *last, size_t stride, fdl_batch batch,
                      const fdl_predictions *to);
    double (*total_weight)(const fdl_loss *loss, fdl_batch batch);
} fdl_loss_loops;

#endif
