/* With many blocks, each thread takes whole blocks through its own copy of the chain's buffers.
 * With few, the threads share each layer of each block, as they do in training. */
#include "dense/predict.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "dense/phase.h"

enum {
    /* Enough rows to repay reading the weights, and few enough that the buffers stay in cache. */
    BLOCK_ROWS = 128,
    /* Very wide layers get fewer rows, so that no buffer has more values than this. */
    MAX_BLOCK_VALUES = 1 << 22,
    /* With less work than this, the threads would finish at very different times. */
    MIN_BLOCKS_PER_REPLICA = 4,
    /* A replica's buffers start cold, so it needs more work than a piece of a phase does. */
    MIN_PIECES_PER_REPLICA = 8,
};

/* A call takes at least this many multiply-adds, unless the rows run out. */
#define WORK_PER_CALL ((size_t)1 << 33)

/* One copy of the chain, with its own buffers. It runs one block at a time. */
typedef struct {
    fdl_chain chain;
    bool has_suspect_input;
    size_t first_overflow;
    fdl_layer layers[];
} replica;

typedef struct {
    const fdl_chain *chain;
    const fdl_prediction *prediction;
    const fdl_predictions *to;
    char *memory;
    atomic_size_t next_row;
    size_t end_row;
} prediction_job;

static size_t work_per_block(const fdl_chain *chain) {
    size_t work = 0;
    for (size_t k = 0; k < chain->depth; k++)
        work += layer_work(chain, k, chain->capacity);
    return work;
}

static size_t header_bytes(const fdl_chain *chain) {
    return fdl_round_up(sizeof(replica) + chain->depth * sizeof(fdl_layer), CACHE_LINE);
}

static fdl_chain replicate(const fdl_chain *chain, size_t replicas) {
    fdl_chain copy = *chain;
    copy.threads = replicas == 1 ? chain->threads : 1;
    return copy;
}

fdl_prediction fdl_plan_prediction(fdl_chain *chain, size_t rows) {
    size_t widest = is_sparse(chain, 0) ? 1 : chain->layers[0].inputs;
    for (size_t k = 0; k < chain->depth; k++)
        widest = fdl_larger(widest, chain->layers[k].units);
    size_t most_rows = fdl_smaller(BLOCK_ROWS, MAX_BLOCK_VALUES / widest);
    chain->capacity = fdl_larger(1, fdl_smaller(rows, most_rows));

    const size_t blocks = rows / chain->capacity;
    size_t replicas =
        fdl_count_pieces(blocks * work_per_block(chain) / MIN_PIECES_PER_REPLICA, chain->threads);
    if (blocks < MIN_BLOCKS_PER_REPLICA * replicas)
        replicas = 1;
    fdl_chain copy = replicate(chain, replicas);
    return (fdl_prediction){
        .rows = rows,
        .replicas = replicas,
        .replica_bytes = header_bytes(chain) + fdl_chain_lay_out(&copy, NULL),
        .first_overflow = rows,
    };
}

static replica *replica_at(const prediction_job *job, size_t index) {
    return (replica *)(job->memory + index * job->prediction->replica_bytes);
}

static void run_block(replica *own, fdl_batch block, const fdl_predictions *to) {
    const fdl_chain *chain = &own->chain;
    fdl_chain_forward(chain, &(fdl_step){.batch = block, .loss_scale = to->losses != NULL});
    for (size_t piece = 0; piece < chain->max_pieces; piece++)
        own->has_suspect_input |= !isfinite(chain->pieces[piece].activation_squares);
    if (to->losses)
        memcpy(to->losses + block.first_row, chain->losses, block.size * sizeof(double));
    const fdl_loss_loops *loops = fdl_loss_loops_of(chain->isa, chain->precision);
    size_t finite_rows = loops->predict(chain->loss.kind, &chain->layers[chain->depth - 1],
                                        padded_length(chain, block.size), block, to);
    if (finite_rows < block.size)
        own->first_overflow = fdl_smaller(own->first_overflow, block.first_row + finite_rows);
}

static void run_replica(void *context, size_t index) {
    prediction_job *job = context;
    replica *own = replica_at(job, index);
    memcpy(own->layers, job->chain->layers, job->chain->depth * sizeof(fdl_layer));
    own->chain = replicate(job->chain, job->prediction->replicas);
    own->chain.layers = own->layers;
    own->has_suspect_input = false;
    own->first_overflow = job->prediction->rows;
    fdl_chain_lay_out(&own->chain, (char *)own + header_bytes(job->chain));

    const size_t block_rows = own->chain.capacity;
    size_t row;
    while ((row = atomic_fetch_add(&job->next_row, block_rows)) < job->end_row) {
        fdl_batch block = {.first_row = row, .size = fdl_smaller(block_rows, job->end_row - row)};
        run_block(own, block, job->to);
    }
}

void fdl_predict_next_rows(const fdl_chain *chain, fdl_prediction *prediction,
                           const fdl_predictions *to, char *memory) {
    const size_t replicas = prediction->replicas, first = prediction->next_row;
    const size_t block_work = work_per_block(chain);
    const size_t most_blocks = WORK_PER_CALL / block_work + MIN_BLOCKS_PER_REPLICA * replicas;
    const size_t end = fdl_smaller(first + most_blocks * chain->capacity, prediction->rows);
    prediction_job job = {chain, prediction, to, memory, first, end};
    fdl_run_pieces(chain->parallel, run_replica, &job, replicas,
                   (end - first) / chain->capacity * block_work);
    prediction->next_row = end;
    for (size_t index = 0; index < replicas; index++) {
        const replica *done = replica_at(&job, index);
        prediction->has_suspect_input |= done->has_suspect_input;
        prediction->first_overflow = fdl_smaller(prediction->first_overflow, done->first_overflow);
    }
}
