/* Elementwise updates of a parameter and its state, and the read of a gradient that precedes them.
 */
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
 * The average, FDL_PARAM plus any residual, moves towards FDL_GRAD by take1, which is 1 - keep1.
 */
enum { FDL_PARAM, FDL_GRAD, FDL_STATE, FDL_OPERANDS = FDL_STATE + 3 };

/* Prepared once per step. Each is rounded once, to the arrays' precision. */
typedef struct {
    double grad_scale;   /* Clipping factor, negated to maximize. */
    double weight_decay; /* Coupled: grad += weight_decay * param. */
    double shrink;       /* Decoupled: param *= shrink. */
    double keep1, take1; /* first moment or velocity = keep1 * itself + take1 * grad */
    double keep2, take2; /* second moment = keep2 * itself + take2 * grad^2 */
    double nesterov_velocity, nesterov_grad; /* The look-ahead; off if nesterov_velocity is 0. */
    double eps_inside, root_scale, eps;      /* sqrt(moment + eps_inside) * root_scale + eps */
    double rate;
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
