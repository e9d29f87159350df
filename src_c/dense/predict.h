/* Runs a chain over the rows of its data set, a block of rows at a time. */
#ifndef FDL_PREDICT_H
#define FDL_PREDICT_H

#include "dense/chain.h"

typedef struct {
    /* fdl_plan_prediction sets these. */
    size_t rows, next_row;
    size_t replicas, replica_bytes; /* The working memory must have room for all replicas. */
    /* Whether an input so far was NaN, infinite or huge. It costs little to notice this. */
    bool has_suspect_input;
    /* The first row whose output is not finite, or the number of rows if there is none. */
    size_t first_overflow;
} fdl_prediction;

/* It also sets the chain's capacity. */
fdl_prediction fdl_plan_prediction(fdl_chain *chain, size_t rows);

/* Predicts from `next_row` on for a fraction of a second, so that the caller can handle signals. */
void fdl_predict_next_rows(const fdl_chain *chain, fdl_prediction *prediction,
                           const fdl_predictions *to, char *memory);

#endif
