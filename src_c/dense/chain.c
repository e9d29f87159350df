/* A chain's memory, and its forward and backward phases. The loops that they call do the
 * arithmetic. */
#include <float.h>

#include "dense/phase.h"

enum {
    /* A step with less work than this runs on one thread, since its phases are too short to share.
     */
    MIN_SHARED_STEP_WORK = 3 << 20,
    /* An output's loss costs about this many multiply-adds. */
    LOSS_WORK = 64,
    /* Every piece of the first layer reads the whole batch. If that fits in its cache, gathering it
     * again is quicker than fetching it from the caches of other cores. */
    MAX_OWN_INPUT_BYTES = 512 << 10,
};

/* Memory */

typedef struct {
    char *memory;
    size_t used;
} arena;

static void *take_memory(arena *from, size_t bytes) {
    size_t start = from->used;
    from->used += fdl_round_up(bytes, 2 * CACHE_LINE);
    return from->memory ? from->memory + start : NULL;
}

static size_t count_max_pieces(const fdl_chain *chain) {
    size_t work = 0;
    for (size_t k = 0; k < chain->depth; k++)
        work += layer_work(chain, k, chain->capacity);
    if (chain->training)
        work *= 2;                              /* The backward products are at least as large. */
    if (chain->training && is_sparse(chain, 0)) /* The optimizer visits every weight. */
        work += chain->layers->inputs * chain->layers->units * ELEMENTWISE_WORK;
    return work < MIN_SHARED_STEP_WORK ? 1 : fdl_count_pieces(work, chain->threads);
}

/* Room for a gathered batch, in either memory order if it may take either. */
static size_t bytes_for_inputs(const fdl_chain *chain) {
    if (is_sparse(chain, 0))
        return 0;
    const size_t inputs = chain->layers[0].inputs;
    size_t values = chain->capacity * padded_length(chain, inputs);
    if (fdl_is_column_major(&chain->dense))
        values = fdl_larger(values, inputs * padded_length(chain, chain->capacity));
    return values * value_bytes(chain);
}

size_t fdl_chain_lay_out(fdl_chain *chain, char *memory) {
    const size_t size = value_bytes(chain);
    const size_t row_bytes = padded_length(chain, chain->capacity) * size;
    arena all = {memory, memory ? -(uintptr_t)memory % _Alignof(fdl_piece) : CACHE_LINE};
    chain->max_pieces = count_max_pieces(chain);
    chain->pieces = take_memory(&all, chain->max_pieces * sizeof *chain->pieces);
    chain->losses = take_memory(&all, chain->capacity * sizeof(double));
    for (size_t k = 0; k < chain->depth; k++) {
        fdl_layer *layer = &chain->layers[k];
        const size_t bytes = layer->units * row_bytes;
        const bool has_batchnorm = layer->batchnorm != FDL_NO_BATCHNORM;
        layer->products = layer->outputs = take_memory(&all, bytes);
        if (chain->training && has_batchnorm)
            layer->outputs = take_memory(&all, bytes);
        if (chain->training || k == chain->depth - 1)
            layer->gradients = take_memory(&all, bytes);
        if (has_batchnorm) {
            layer->mean = take_memory(&all, layer->units * size);
            layer->var = take_memory(&all, layer->units * size);
            layer->inverse_deviation = take_memory(&all, layer->units * size);
        }
    }
    if (chain->training)
        chain->row_squares =
            take_memory(&all, weight_rows_before(chain, chain->depth) * sizeof(double));

    const size_t input_bytes = bytes_for_inputs(chain);
    chain->pieces_own_inputs =
        chain->depth > 1 && input_bytes && input_bytes <= MAX_OWN_INPUT_BYTES;
    char *shared_inputs = take_memory(&all, chain->pieces_own_inputs ? 0 : input_bytes);
    for (size_t piece = 0; piece < chain->max_pieces; piece++) {
        char *scratch = take_memory(&all, FDL_PRODUCT_SCRATCH_BYTES);
        char *inputs = chain->pieces_own_inputs ? take_memory(&all, input_bytes) : shared_inputs;
        if (memory)
            chain->pieces[piece] = (fdl_piece){.scratch = scratch, .inputs = inputs};
    }
    return all.used;
}

/* Forward */

static fdl_pass pass_over(const phase *in, size_t k) {
    bool drops = in->step.dropout && k < in->chain->depth - 1;
    return (fdl_pass){
        .examples = in->step.batch.size,
        .stride = in->stride,
        .training = in->chain->training,
        .dropout = drops ? in->step.dropout : 0,
        .dropout_key = drops ? in->step.dropout_keys[k] : 0,
    };
}

/* A product that reads unit-major rows can take in their padding, and so needs no partial vector.
 */
static size_t columns_with_padding(const phase *in) {
    size_t examples = in->step.batch.size;
    size_t lanes = *in->chain->isa->vector_bytes / value_bytes(in->chain);
    bool is_thin = examples <= line_values(in->chain) * 3 / 4;
    return is_thin ? examples : fdl_round_up(examples, lanes);
}

static void gather(const phase *in, size_t piece, fdl_range examples) {
    const fdl_chain *chain = in->chain;
    fdl_matrix to = fdl_transposed(inputs_of(in, piece, 0));
    chain->pieces[piece].activation_squares +=
        input_loops(chain)->gather(&chain->dense, in->step.batch, examples, to);
}

static void gather_piece(void *context, size_t piece) {
    const phase *in = context;
    gather(in, piece, fdl_share(in->step.batch.size, piece, in->pieces, 1));
}

static void sum_weight_squares(const phase *in, size_t piece) {
    const fdl_chain *chain = in->chain;
    const fdl_layer *layer = &chain->layers[in->layer];
    double *sums = chain->row_squares + weight_rows_before(chain, in->layer);
    size_t length = weight_row_length(layer);
    fdl_range rows = fdl_share(weight_rows(layer), piece, in->pieces, 1);
    for (size_t row = rows.end; row-- > rows.first;) /* The last are likeliest to be in cache. */
        sums[row] = layer_loops(chain)->sum_squares(
            layer->params[FDL_WEIGHTS] + row * length * value_bytes(chain), length);
}

static void forward_block(const phase *in, size_t piece, fdl_range units, fdl_range examples) {
    const fdl_chain *chain = in->chain;
    const fdl_layer *layer = &chain->layers[in->layer];
    const fdl_pass pass = pass_over(in, in->layer);
    fdl_matrix weights = like_weights(layer, layer->params[FDL_WEIGHTS]);
    fdl_matrix products = unit_major(in, layer->products);
    double squares = 0;
    if (is_sparse(chain, in->layer)) {
        squares = input_loops(chain)->sparse_forward(&chain->sparse, in->step.batch, weights, units,
                                                     products);
    } else {
        if (in->layer == 0 && chain->pieces_own_inputs)
            gather(in, piece, examples);
        fdl_product product = {
            .rows = layer->units,
            .columns = in->layer ? columns_with_padding(in) : pass.examples,
            .depth = layer->inputs,
            .a = weights,
            .b = inputs_of(in, piece, in->layer),
            .c = products,
        };
        fdl_range columns = {examples.first,
                             examples.end == pass.examples ? product.columns : examples.end};
        multiply(in, piece, &product, units, columns);
    }
    squares += layer_loops(chain)->forward(layer, &pass, units, examples);
    chain->pieces[piece].activation_squares += squares;
    if (in->step.sums_weights)
        sum_weight_squares(in, piece);
}

static fdl_range share_of_batch(const phase *in, size_t piece) {
    return fdl_share(in->step.batch.size, piece, in->pieces, line_values(in->chain));
}

static fdl_range share_of_units(const phase *in, size_t piece) {
    return fdl_share(in->chain->layers[in->layer].units, piece, in->pieces, 1);
}

static void forward_piece(void *context, size_t piece) {
    const phase *in = context;
    forward_block(in, piece, share_of_units(in, piece), (fdl_range){0, in->step.batch.size});
}

static void loss_piece(void *context, size_t piece) {
    const phase *in = context;
    const fdl_chain *chain = in->chain;
    fdl_loss_loops_of(chain->isa, chain->precision)
        ->differentiate(&chain->loss, &chain->layers[chain->depth - 1], in->stride, in->step.batch,
                        share_of_batch(in, piece), in->step.loss_scale, chain->losses);
}

/* The loss needs all outputs of an example. So a narrow last layer is cut by example, and then each
 * piece can go straight on to its loss. */
static void last_layer_piece(void *context, size_t piece) {
    const phase *in = context;
    forward_block(in, piece, (fdl_range){0, in->chain->layers[in->layer].units},
                  share_of_batch(in, piece));
    loss_piece(context, piece);
}

fdl_cost fdl_chain_forward(const fdl_chain *chain, const fdl_step *step) {
    const size_t examples = step->batch.size, last = chain->depth - 1;
    const size_t lines = fdl_round_up(examples, line_values(chain)) / line_values(chain);
    const fdl_layer *last_layer = &chain->layers[last];
    const size_t loss_work = last_layer->units * examples * LOSS_WORK;
    phase next = first_phase(chain, step);
    for (size_t piece = 0; piece < chain->max_pieces; piece++)
        chain->pieces[piece].activation_squares = 0;

    if (!is_sparse(chain, 0) && !chain->pieces_own_inputs)
        run_phase(&next, gather_piece, examples * chain->dense.columns * ELEMENTWISE_WORK,
                  examples);
    bool joins_loss = step->loss_scale && last_layer->units <= examples &&
                      last_layer->batchnorm == FDL_NO_BATCHNORM && !is_sparse(chain, last);
    for (next.layer = 0; next.layer < chain->depth; next.layer++) {
        const fdl_layer *layer = &chain->layers[next.layer];
        size_t work = layer_work(chain, next.layer, examples);
        if (next.layer == last && joins_loss)
            run_phase(&next, last_layer_piece, work + loss_work, lines);
        else
            run_phase(&next, forward_piece, work, layer->units);
    }
    if (step->loss_scale && !joins_loss)
        run_phase(&next, loss_piece, loss_work, lines);

    fdl_cost cost = {0, 0};
    if (step->loss_scale)
        cost.loss = step->loss_scale * sum_in_order(chain->losses, examples);
    if (step->sums_weights)
        cost.weight_squares =
            sum_in_order(chain->row_squares, weight_rows_before(chain, chain->depth));
    return cost;
}

/* Backward */

static void backward_piece(void *context, size_t piece) {
    const phase *in = context;
    const fdl_chain *chain = in->chain;
    const fdl_layer *layer = &chain->layers[in->layer];
    const fdl_pass pass = pass_over(in, in->layer);
    const fdl_range units = share_of_units(in, piece);
    if (in->layer < chain->depth - 1) {
        const fdl_layer *above = layer + 1;
        fdl_product product = {
            .rows = layer->units,
            .columns = columns_with_padding(in),
            .depth = above->units,
            .a = fdl_transposed(like_weights(above, above->params[FDL_WEIGHTS])),
            .b = unit_major(in, above->gradients),
            .c = unit_major(in, layer->gradients),
        };
        multiply(in, piece, &product, units, (fdl_range){0, product.columns});
    }
    chain->pieces[piece].gradient_squares += layer_loops(chain)->backward(layer, &pass, units);
}

bool fdl_chain_backward(const fdl_chain *chain, const fdl_step *step) {
    const size_t examples = step->batch.size;
    phase next = first_phase(chain, step);
    for (size_t piece = 0; piece < chain->max_pieces; piece++)
        chain->pieces[piece].gradient_squares = 0;
    for (next.layer = chain->depth; next.layer--;) {
        size_t units = chain->layers[next.layer].units, work = units * examples * ELEMENTWISE_WORK;
        /* Where forward shared the layer, each thread still has its own units' buffers in cache. */
        if (next.layer < chain->depth - 1)
            work = fdl_larger(layer_work(chain, next.layer + 1, examples),
                              layer_work(chain, next.layer, examples));
        run_phase(&next, backward_piece, work, units);
    }

    double activations = 0, gradients = 0;
    for (size_t piece = 0; piece < chain->max_pieces; piece++) {
        activations += chain->pieces[piece].activation_squares;
        gradients += chain->pieces[piece].gradient_squares;
    }
    /* A weight's gradient is a dot product of activations and gradients, so by the Cauchy-Schwarz
     * inequality its square is at most the product of these sums. A NaN fails the comparison. The
     * margin covers rounding, and columns that repeat in a sparse row. */
    const double limit = (chain->precision == FDL_FLOAT32 ? FLT_MAX : DBL_MAX) / 0x1p24;
    return (1 + activations) * (1 + gradients) < limit;
}
