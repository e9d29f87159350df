/* Cutting work into pieces for threads. Work is counted in multiply-adds. */
#ifndef FDL_PIECES_H
#define FDL_PIECES_H

#include "core/loops.h"

enum {
    /* About 2 microseconds: handing a smaller piece to another thread costs more than it saves. */
    FDL_MIN_PIECE_WORK = 256 << 10,
};

/* Calls task(context, piece) for each piece, on any threads: `parallel` in _core/runtime.pxd. */
typedef void (*fdl_parallel)(void (*task)(void *context, size_t piece), void *context,
                             size_t pieces, size_t traffic, int backwards);

static inline size_t fdl_smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t fdl_larger(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t fdl_round_up(size_t count, size_t multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

static inline size_t fdl_value_bytes(int precision) {
    return precision == FDL_FLOAT32 ? sizeof(float) : sizeof(double);
}

static inline size_t fdl_count_pieces(size_t work, size_t most) {
    return fdl_larger(1, fdl_smaller(work / FDL_MIN_PIECE_WORK, most));
}

/* One of `pieces` nearly equal shares of `total` items, which starts at a multiple of `multiple`.
 */
static inline fdl_range fdl_share(size_t total, size_t piece, size_t pieces, size_t multiple) {
    if (pieces == 1) /* Spares a small network the divisions. */
        return (fdl_range){0, total};
    size_t groups = (total + multiple - 1) / multiple;
    size_t first = groups * piece / pieces * multiple,
           end = groups * (piece + 1) / pieces * multiple;
    return (fdl_range){first, fdl_smaller(end, total)};
}

static inline void fdl_run_pieces(fdl_parallel parallel, void (*task)(void *, size_t),
                                  void *context, size_t pieces, size_t work) {
    /* The pool counts work in bytes moved. A byte takes about as long as two multiply-adds. */
    const size_t traffic = work / 2;
    if (pieces == 1)
        task(context, 0);
    else
        parallel(task, context, pieces, traffic, false);
}

#endif
