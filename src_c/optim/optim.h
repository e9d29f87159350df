/* Elementwise updates of a parameter and its state, and the norm of a gradient.
 * The arrays are contiguous, and may lie at any address: they need no alignment. */
#ifndef FDL_OPTIM_H
#define FDL_OPTIM_H

#include <stddef.h>

enum { FDL_SGD, FDL_RMSPROP, FDL_ADAM, FDL_AVERAGE, FDL_FORMULAS };

/* Positions in `arrays`. State that an option does not need is NULL.
 *
 *              FDL_STATE      + 1        + 2
 *   SGD        velocity
 *   RMSprop    mean_square    mean_grad  velocity
 *   Adam       m              v          max_v
 *   average    residual
 *
 * For FDL_AVERAGE, the average is FDL_PARAM plus the residual, if there is one. It moves the
 * fraction weight1 of the way to FDL_GRAD, and decay1 is 1 - weight1.
 */
enum { FDL_STATE_SLOTS = 3 };
enum { FDL_PARAM, FDL_GRAD, FDL_STATE, FDL_OPERANDS = FDL_STATE + FDL_STATE_SLOTS };

/* Prepared once per step. Each is rounded once, to the arrays' precision. */
typedef struct {
    double grad_scale;      /* Clipping factor, negated to maximize. */
    double weight_decay;    /* Coupled: grad += weight_decay * param. */
    double shrink;          /* Decoupled: param *= shrink. */
    double decay1, weight1; /* first moment or velocity = decay1 * itself + weight1 * grad */
    double decay2, weight2; /* second moment = decay2 * itself + weight2 * grad^2 */
    double nesterov_velocity, nesterov_grad; /* The look-ahead; off if nesterov_velocity is 0. */
    double eps_inside, root_scale, eps;      /* sqrt(moment + eps_inside) * root_scale + eps */
    double rate;                             /* param -= rate * direction */
} fdl_scalars;

/* The norm is peak * sqrt(squares), a form that cannot overflow. A NaN makes both NaN. */
typedef struct {
    double peak, squares;
} fdl_norm;

typedef struct {
    void (*update[FDL_FORMULAS])(const fdl_scalars *scalars, char *const *arrays, size_t size);
    fdl_norm (*norm)(const char *values, size_t size);
    int vector_bytes;
} fdl_optim_loops;

#endif
