/* The last phase of a step: the weights' gradients, and the optimizer's update. */
#include <math.h>
#include <string.h>

#include "dense/phase.h"

/* More prefetches at once than this would stall the core. */
enum { MAX_PREFETCHED_LINES = 32 };

/* Fetches a piece's share of the next batch, a few cache lines at a time. The rows of a shuffled
 * batch lie far apart, so gathering them would otherwise wait for memory at every one. */
typedef struct {
    fdl_range examples; /* Those still to come. */
    size_t offset, row_bytes;
    double lines_per_output;
} row_prefetcher;

static row_prefetcher plan_prefetching(const phase *in, size_t piece, size_t outputs) {
    const fdl_dense_rows *data = &in->chain->dense;
    fdl_range examples = {0, in->step.next_batch.size};
    if (!in->chain->pieces_own_inputs)
        examples = fdl_share(examples.end, piece, in->pieces, 1);
    size_t row_bytes = data->column_stride > 0 ? data->columns * data->column_stride : 0;
    size_t lines = (examples.end - examples.first) * (row_bytes / CACHE_LINE + 1);
    return (row_prefetcher){examples, 0, row_bytes, (double)lines / outputs};
}

static void prefetch_rows(row_prefetcher *from, const phase *in, size_t outputs) {
    const fdl_dense_rows *data = &in->chain->dense;
    size_t lines = fdl_smaller(outputs * from->lines_per_output + 1, MAX_PREFETCHED_LINES);
    for (; lines && from->examples.first < from->examples.end; lines--) {
        size_t row = fdl_row_of(in->step.next_batch, from->examples.first);
        __builtin_prefetch(data->data + (ptrdiff_t)row * data->row_stride + from->offset, 0, 2);
        from->offset += CACHE_LINE;
        if (from->offset >= from->row_bytes + CACHE_LINE) {
            from->offset = 0;
            from->examples.first++;
        }
    }
}

/* A piece's work on one parameter. */
typedef struct {
    const phase *in;
    const fdl_layer *layer;
    int param;
    row_prefetcher next_rows;
} update_target;

static const fdl_param_update *update_of(const update_target *target) {
    size_t k = (size_t)(target->layer - target->in->chain->layers);
    return &target->in->update->params[k * FDL_LAYER_PARAMS + target->param];
}

static void update_values(const update_target *target, size_t first, size_t count, char *gradient) {
    const fdl_chain *chain = target->in->chain;
    const fdl_param_update *how = update_of(target);
    const size_t offset = first * value_bytes(chain);
    char *arrays[FDL_OPERANDS] = {
        [FDL_PARAM] = target->layer->params[target->param] + offset,
        [FDL_GRAD] = gradient,
    };
    for (int slot = 0; slot < FDL_STATE_SLOTS; slot++)
        arrays[FDL_STATE + slot] = how->state[slot] ? how->state[slot] + offset : NULL;
    fdl_optim_loops_of(chain->isa, chain->precision)
        ->update[target->in->update->formula](&how->scalars, arrays, count);
}

static void add_row_squares(const update_target *target, fdl_matrix gradient, fdl_range rows,
                            size_t width) {
    const fdl_chain *chain = target->in->chain;
    double *sums = chain->row_squares + weight_rows_before(chain, target->layer - chain->layers);
    for (size_t row = rows.first; row < rows.end; row++) {
        sums[row] += layer_loops(chain)->sum_squares(gradient.data, width);
        gradient.data += gradient.row_stride * value_bytes(chain);
    }
}

static void update_weights(void *context, fdl_matrix gradient, fdl_range rows, fdl_range columns) {
    const update_target *target = context;
    const size_t length = weight_row_length(target->layer), width = columns.end - columns.first;
    if (target->in->update->measures)
        add_row_squares(target, gradient, rows, width);
    if (width == length) {
        update_values(target, rows.first * length, (rows.end - rows.first) * length, gradient.data);
        return;
    }
    for (size_t row = rows.first; row < rows.end; row++) {
        update_values(target, row * length + columns.first, width, gradient.data);
        gradient.data += gradient.row_stride * value_bytes(target->in->chain);
    }
}

static void prefetch_for_tile(void *context, size_t outputs) {
    update_target *target = context;
    prefetch_rows(&target->next_rows, target->in, outputs);
}

static void sparse_weight_gradients(update_target *target, fdl_range rows) {
    const phase *in = target->in;
    const fdl_layer *layer = target->layer;
    const size_t length = weight_row_length(layer), row_bytes = length * value_bytes(in->chain);
    fdl_matrix stored = {layer->grads[FDL_WEIGHTS] + rows.first * row_bytes, length, 1};
    memset(stored.data, 0, (rows.end - rows.first) * row_bytes);
    const fdl_range whole_row = {0, length};
    input_loops(in->chain)->sparse_gradient(
        &in->chain->sparse, in->step.batch, unit_major(in, layer->gradients),
        layer->weights_by_unit ? rows : whole_row, layer->weights_by_unit ? whole_row : rows,
        like_weights(layer, layer->grads[FDL_WEIGHTS]));
    if (in->update)
        update_weights(target, stored, rows, whole_row);
}

/* Works on contiguous rows of the weights, so that the optimizer gets long runs. */
static void weight_gradients(const phase *in, size_t piece, size_t k, fdl_range rows) {
    const fdl_layer *layer = &in->chain->layers[k];
    update_target target = {.in = in, .layer = layer, .param = FDL_WEIGHTS};
    if (is_sparse(in->chain, k)) {
        sparse_weight_gradients(&target, rows);
        return;
    }
    fdl_matrix gradients = unit_major(in, layer->gradients), inputs = inputs_of(in, piece, k);
    fdl_product product = {
        .rows = weight_rows(layer),
        .columns = weight_row_length(layer),
        .depth = in->step.batch.size,
        .a = layer->weights_by_unit ? gradients : inputs,
        .b = fdl_transposed(layer->weights_by_unit ? inputs : gradients),
        .c = {layer->grads[FDL_WEIGHTS], weight_row_length(layer), 1},
    };
    if (in->update) {
        product.consume = update_weights;
        product.context = &target;
    }
    if (in->update && k == 0) {
        product.before_tile = prefetch_for_tile;
        target.next_rows = plan_prefetching(in, piece, (rows.end - rows.first) * product.columns);
    }
    multiply(in, piece, &product, rows, (fdl_range){0, product.columns});
}

static void update_unit_params(const phase *in, const fdl_layer *layer, fdl_range units) {
    const size_t count = units.end - units.first, offset = units.first * value_bytes(in->chain);
    for (int param = FDL_BIAS; param < FDL_LAYER_PARAMS; param++) {
        const update_target target = {.in = in, .layer = layer, .param = param};
        if (layer->params[param])
            update_values(&target, units.first, count, layer->grads[param] + offset);
    }
    if (layer->batchnorm != FDL_NO_BATCHNORM)
        layer_loops(in->chain)->update_running_statistics(layer, in->step.batch.size,
                                                          in->update->running_decay, units);
}

static void update_piece(void *context, size_t piece) {
    const phase *in = context;
    /* The first layer comes last, so that its weights are in cache for the next forward pass. */
    for (size_t k = in->chain->depth; k--;) {
        const fdl_layer *layer = &in->chain->layers[k];
        fdl_range rows = fdl_share(weight_rows(layer), piece, in->pieces, 1);
        fdl_range units = fdl_share(layer->units, piece, in->pieces, 1);
        if (rows.first < rows.end)
            weight_gradients(in, piece, k, rows);
        if (in->update && units.first < units.end)
            update_unit_params(in, layer, units);
    }
}

static void run_update_phase(const fdl_chain *chain, const fdl_step *step,
                             const fdl_update *update) {
    phase next = first_phase(chain, step);
    next.update = update;
    size_t work = 0;
    for (size_t k = 0; k < chain->depth; k++)
        work += layer_work(chain, k, step->batch.size) +
                chain->layers[k].units * chain->layers[k].inputs * ELEMENTWISE_WORK;
    run_phase(&next, update_piece, work, chain->max_pieces);
}

void fdl_chain_store_weight_gradients(const fdl_chain *chain, const fdl_step *step) {
    run_update_phase(chain, step, NULL);
}

double fdl_chain_update(const fdl_chain *chain, const fdl_step *step, const fdl_update *update) {
    const size_t rows = weight_rows_before(chain, chain->depth);
    if (update->measures)
        memset(chain->row_squares, 0, rows * sizeof *chain->row_squares);
    run_update_phase(chain, step, update);
    if (!update->measures)
        return 0;
    double squares = sum_in_order(chain->row_squares, rows);
    for (const fdl_layer *layer = chain->layers; layer < chain->layers + chain->depth; layer++)
        for (int param = FDL_BIAS; param < FDL_LAYER_PARAMS; param++)
            if (layer->params[param])
                squares += layer_loops(chain)->sum_squares(layer->grads[param], layer->units);
    return sqrt(squares);
}

void fdl_chain_update_running_statistics(const fdl_chain *chain, size_t examples, double decay) {
    for (const fdl_layer *layer = chain->layers; layer < chain->layers + chain->depth; layer++)
        if (layer->batchnorm != FDL_NO_BATCHNORM)
            layer_loops(chain)->update_running_statistics(layer, examples, decay,
                                                          (fdl_range){0, layer->units});
}
