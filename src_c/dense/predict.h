/* Runs a chain over all rows of its data set, a block of rows at a time. */
#ifndef FDL_PREDICT_H
#define FDL_PREDICT_H

#include "dense/chain.h"

typedef struct {
    /* Whether an input was NaN, infinite or huge. It costs nothing extra to notice this. */
    bool has_suspect_input;
    /* The first row whose output is not finite, or the number of rows if there is none. */
    size_t first_overflow;
} fdl_prediction_faults;

/* The bytes of working memory that fdl_predict needs. It also sets the chain's capacity. */
size_t fdl_plan_prediction(fdl_chain *chain, size_t rows);

fdl_prediction_faults fdl_predict(const fdl_chain *chain, size_t rows, const fdl_predictions *to,
                                  char *memory);

#endif
