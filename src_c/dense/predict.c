/* With many blocks, each thread takes whole blocks through its own copy of the chain's buffers.
 * With few, the threads share each layer of each block, as they do in training. */
#include "dense/predict.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    /* Enough rows to repay reading the weights, and few enough that the buffers stay in cache. */
    BLOCK_ROWS = 128,
    /* Very wide layers get fewer rows, so that no buffer has more values than this. */
    MAX_BLOCK_VALUES = 1 << 22,
    MIN_BLOCKS_PER_THREAD = 4,
};

/* A lane is one copy of the chain, which runs one block at a time. */
typedef struct {
    fdl_chain chain;
    fdl_prediction_faults faults;
    fdl_layer layers[];
} lane;

typedef struct {
    const fdl_chain *chain;
    const fdl_predictions *to;
    size_t rows, lanes, lane_bytes;
    char *memory;
    atomic_size_t next_row;
} prediction;

static size_t work_for(const fdl_chain *chain, size_t rows) {
    size_t work = 0;
    for (size_t k = 0; k < chain->depth; k++)
        work += rows * chain->layers[k].inputs * chain->layers[k].units;
    return work;
}

static size_t count_lanes(const fdl_chain *chain, size_t rows) {
    size_t lanes = fdl_count_pieces(work_for(chain, rows) / 8, chain->threads);
    return rows / chain->capacity >= MIN_BLOCKS_PER_THREAD * lanes ? lanes : 1;
}

static size_t header_bytes(const fdl_chain *chain) {
    return fdl_round_up(sizeof(lane) + chain->depth * sizeof(fdl_layer), CACHE_LINE);
}

static size_t lane_bytes(const fdl_chain *chain, size_t lanes) {
    fdl_chain copy = *chain;
    copy.threads = lanes == 1 ? chain->threads : 1;
    return header_bytes(chain) + fdl_chain_lay_out(&copy, NULL);
}

size_t fdl_plan_prediction(fdl_chain *chain, size_t rows) {
    size_t widest = chain->sparse.values ? 1 : chain->layers[0].inputs;
    for (size_t k = 0; k < chain->depth; k++)
        widest = fdl_larger(widest, chain->layers[k].units);
    chain->capacity =
        fdl_larger(1, fdl_smaller(fdl_smaller(rows, BLOCK_ROWS), MAX_BLOCK_VALUES / widest));
    size_t lanes = count_lanes(chain, rows);
    return lanes * lane_bytes(chain, lanes);
}

static lane *lane_at(const prediction *job, size_t index) {
    return (lane *)(job->memory + index * job->lane_bytes);
}

static void run_block(lane *own, fdl_batch block, const fdl_predictions *to) {
    const fdl_chain *chain = &own->chain;
    fdl_chain_forward(chain, &(fdl_step){.batch = block, .loss_scale = to->losses != NULL});
    for (size_t piece = 0; piece < chain->max_pieces; piece++)
        own->faults.has_suspect_input |= !isfinite(chain->pieces[piece].activation_squares);
    if (to->losses)
        memcpy(to->losses + block.first_row, chain->losses, block.size * sizeof(double));
    size_t finite_rows = fdl_loss_loops_of(chain->isa, chain->precision)
                             ->predict(chain->loss.kind, &chain->layers[chain->depth - 1],
                                       fdl_chain_stride(chain, block.size), block, to);
    if (finite_rows < block.size)
        own->faults.first_overflow =
            fdl_smaller(own->faults.first_overflow, block.first_row + finite_rows);
}

static void run_lane(void *context, size_t index) {
    prediction *job = context;
    lane *own = lane_at(job, index);
    own->chain = *job->chain;
    own->chain.threads = job->lanes == 1 ? job->chain->threads : 1;
    own->chain.layers =
        memcpy(own->layers, job->chain->layers, job->chain->depth * sizeof(fdl_layer));
    own->faults = (fdl_prediction_faults){.first_overflow = job->rows};
    fdl_chain_lay_out(&own->chain, (char *)own + header_bytes(job->chain));

    const size_t block_rows = own->chain.capacity;
    size_t row;
    while ((row = atomic_fetch_add(&job->next_row, block_rows)) < job->rows)
        run_block(own,
                  (fdl_batch){.first_row = row, .size = fdl_smaller(block_rows, job->rows - row)},
                  job->to);
}

fdl_prediction_faults fdl_predict(const fdl_chain *chain, size_t rows, const fdl_predictions *to,
                                  char *memory) {
    const size_t lanes = count_lanes(chain, rows);
    prediction job = {chain, to, rows, lanes, lane_bytes(chain, lanes), memory, 0};
    fdl_run_pieces(chain->parallel, run_lane, &job, lanes, work_for(chain, rows));
    fdl_prediction_faults faults = {.first_overflow = rows};
    for (size_t index = 0; index < lanes; index++) {
        fdl_prediction_faults own = lane_at(&job, index)->faults;
        faults.has_suspect_input |= own.has_suspect_input;
        faults.first_overflow = fdl_smaller(faults.first_overflow, own.first_overflow);
    }
    return faults;
}
