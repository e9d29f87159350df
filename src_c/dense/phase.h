/* What the files that run a chain share: a phase, and the sizes and matrices that it works with. */
#ifndef FDL_PHASE_H
#define FDL_PHASE_H

#include "dense/chain.h"

enum {
    /* All but the products cost about this many multiply-adds for each value that they touch. */
    ELEMENTWISE_WORK = 16,
    /* The first layer of a sparse batch is costed as if each row had this many values. */
    SPARSE_ROW_WORK = 512,
};

static inline size_t value_bytes(const fdl_chain *chain) {
    return fdl_value_bytes(chain->precision);
}

static inline size_t line_values(const fdl_chain *chain) {
    return CACHE_LINE / value_bytes(chain);
}

static inline bool is_sparse(const fdl_chain *chain, size_t layer) {
    return layer == 0 && chain->sparse.values;
}

/* The contiguous rows of a layer's weights: how many there are, and how long each is. */
static inline size_t weight_rows(const fdl_layer *layer) {
    return layer->weights_by_unit ? layer->units : layer->inputs;
}

static inline size_t weight_row_length(const fdl_layer *layer) {
    return layer->weights_by_unit ? layer->inputs : layer->units;
}

/* Counts those rows over all layers before layer k. */
static inline size_t weight_rows_before(const fdl_chain *chain, size_t k) {
    size_t rows = 0;
    while (k--)
        rows += weight_rows(&chain->layers[k]);
    return rows;
}

static inline double sum_in_order(const double *values, size_t count) {
    double sums[4] = {0}; /* Independent sums hide the latency of an addition. */
    for (size_t i = 0; i < count; i++)
        sums[i % 4] += values[i];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

/* How many values apart a buffer's rows lie, if each has this many. */
static inline size_t padded_length(const fdl_chain *chain, size_t values) {
    size_t padded = fdl_round_up(values, line_values(chain));
    return padded * value_bytes(chain) % FDL_COLLIDING_STRIDE ? padded
                                                              : padded + line_values(chain);
}

/* The multiply-adds of one product of a layer. A small batch costs as much as reading the weights.
 */
static inline size_t layer_work(const fdl_chain *chain, size_t k, size_t examples) {
    const fdl_layer *layer = &chain->layers[k];
    size_t inputs = is_sparse(chain, k) ? SPARSE_ROW_WORK : layer->inputs;
    return layer->units * (inputs + ELEMENTWISE_WORK) * fdl_larger(examples, line_values(chain));
}

/* Phases */

typedef struct {
    const fdl_chain *chain;
    fdl_step step;
    size_t stride;
    size_t layer, pieces, first_layer_pieces;
    const fdl_update *update;
} phase;

static inline size_t count_pieces(const fdl_chain *chain, size_t work, size_t most) {
    return fdl_count_pieces(work, fdl_smaller(most, chain->max_pieces));
}

static inline phase first_phase(const fdl_chain *chain, const fdl_step *step) {
    const size_t examples = step->batch.size;
    return (phase){
        .chain = chain,
        .step = *step,
        .stride = padded_length(chain, examples),
        .first_layer_pieces =
            count_pieces(chain, layer_work(chain, 0, examples), chain->layers[0].units),
    };
}

static inline void run_phase(phase *next, void (*run_piece)(void *, size_t), size_t work,
                             size_t most_pieces) {
    const fdl_chain *chain = next->chain;
    next->pieces = count_pieces(chain, work, most_pieces);
    fdl_run_pieces(chain->parallel, run_piece, next, next->pieces, work);
}

static inline const fdl_layer_loops *layer_loops(const fdl_chain *chain) {
    return fdl_layer_loops_of(chain->isa, chain->precision);
}

static inline const fdl_input_loops *input_loops(const fdl_chain *chain) {
    return fdl_input_loops_of(chain->isa, chain->precision);
}

/* The matrices of a step. All have a row per unit, or per input. */

static inline fdl_matrix unit_major(const phase *in, char *buffer) {
    return (fdl_matrix){buffer, in->stride, 1};
}

static inline fdl_matrix like_weights(const fdl_layer *layer, char *data) {
    return layer->weights_by_unit ? (fdl_matrix){data, layer->inputs, 1}
                                  : (fdl_matrix){data, 1, layer->units};
}

static inline fdl_matrix inputs_of(const phase *in, size_t piece, size_t k) {
    const fdl_chain *chain = in->chain;
    if (k > 0)
        return unit_major(in, chain->layers[k - 1].outputs);
    /* The update may have more pieces than the first layer had, and the extra ones have no batch.
     */
    char *inputs = chain->pieces[piece < in->first_layer_pieces ? piece : 0].inputs;
    /* The batch keeps the data set's memory order, so that gathering need not transpose. Dot
     * products would then depend on that order, so a thin product always gets rows. */
    bool is_thin = fdl_smaller(in->step.batch.size, chain->layers->units) <= FDL_MAX_DOT_SIDE;
    if (!in->step.batch.rows && fdl_is_column_major(&chain->dense) && !is_thin)
        return unit_major(in, inputs);
    return (fdl_matrix){inputs, 1, padded_length(chain, chain->layers[0].inputs)};
}

static inline void multiply(const phase *in, size_t piece, fdl_product *product, fdl_range rows,
                            fdl_range columns) {
    const fdl_chain *chain = in->chain;
    product->format = chain->format;
    fdl_product_loops_of(chain->isa, chain->precision)
        ->multiply(product, rows, columns, chain->pieces[piece].scratch);
}

#endif
