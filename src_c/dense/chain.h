/* A chain of dense layers, run over arrays that the caller owns.
 *
 * A pass is a sequence of phases, and a phase is a set of pieces that may run in any order, on any
 * threads or all on one. A piece is a share of one layer's units, or of the batch. No result
 * depends on how a phase is cut into pieces. A training step has these phases:
 *
 *   gather     only for a large batch; otherwise the first layer's pieces do it
 *   forward    one phase for each layer
 *   loss       only for a wide last layer; otherwise that layer's pieces do it
 *   backward   one phase for each layer, from last to first
 *   update     one phase for the weights' gradients of all layers, and the optimizer
 *
 * Nothing here allocates, takes a lock or touches Python. */
#ifndef FDL_CHAIN_H
#define FDL_CHAIN_H

#include "dense/pieces.h"
#include "platform/cpu.h"

/* What a piece owns while it runs, and what it reports. */
typedef struct {
    _Alignas(2 * CACHE_LINE) char *scratch;
    char *inputs; /* The gathered batch: the piece's own copy, or one that all pieces share. */
    /* Sums of squares over the step so far. */
    double activation_squares, gradient_squares;
} fdl_piece;

typedef struct {
    /* The caller sets these, and the sizes and arrays of each layer. */
    const fdl_isa *isa;
    int precision;
    fdl_operand_format format;
    fdl_parallel parallel;
    size_t threads;
    fdl_layer *layers;
    size_t depth;
    fdl_dense_rows dense;
    fdl_sparse_rows sparse;
    fdl_loss loss;
    bool training;
    size_t capacity; /* The most examples in a batch. */

    /* fdl_chain_lay_out sets these, and each layer's buffers. */
    size_t max_pieces;
    fdl_piece *pieces;
    bool pieces_own_inputs;
    double *losses; /* One per example. */
    /* For each contiguous row of weights, over all layers, the sum of its squares or of its
     * gradient's. Adding these up in order gives a total that does not depend on the pieces. */
    double *row_squares;
} fdl_chain;

/* One batch's way through the chain. */
typedef struct {
    fdl_batch batch;
    fdl_batch next_batch; /* The update prefetches its rows. It may be empty. */
    double dropout;
    const uint64_t *dropout_keys; /* One for each layer but the last, if there is dropout. */
    /* Forward ends with the loss, and leaves the gradient of loss_scale times its weighted sum.
     * With 0 it computes no loss, and the caller of backward fills in the last layer's gradients.
     */
    double loss_scale;
    bool sums_weights; /* Whether forward also finds the sum of the weights' squares. */
} fdl_step;

typedef struct {
    double loss; /* Times loss_scale. */
    double weight_squares;
} fdl_cost;

/* How the optimizer updates one parameter. Its state arrays are laid out like the parameter. */
typedef struct {
    fdl_scalars scalars;
    char *state[FDL_STATE_SLOTS];
} fdl_param_update;

typedef struct {
    int formula;
    const fdl_param_update *params; /* FDL_LAYER_PARAMS for each layer. */
    double running_decay;           /* For BatchNorm's running statistics. */
    bool measures;                  /* Whether to find the gradients' norm. */
} fdl_update;

/* Gives the chain its buffers in `memory`, which starts on a cache line, and returns their size in
 * bytes. With NULL it only returns the size. */
size_t fdl_chain_lay_out(fdl_chain *chain, char *memory);

fdl_cost fdl_chain_forward(const fdl_chain *chain, const fdl_step *step);

/* Follows forward, and finds every gradient but those of the weights. Returns whether it is certain
 * that all gradients, those of the weights too, are finite and have finite squares. */
bool fdl_chain_backward(const fdl_chain *chain, const fdl_step *step);

/* Either of these follows backward. The first stores the weights' gradients. The second hands each
 * strip of them to the optimizer as it is made, updates all else too, and returns the norm. */
void fdl_chain_store_weight_gradients(const fdl_chain *chain, const fdl_step *step);
double fdl_chain_update(const fdl_chain *chain, const fdl_step *step, const fdl_update *update);

/* For a step that did not end with fdl_chain_update. */
void fdl_chain_update_running_statistics(const fdl_chain *chain, size_t examples, double decay);

#endif
