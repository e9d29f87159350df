/* Copies a block of a product's operand into the order in which the register tile reads it, and
 * rounds it on the way if the format asks for that. */
#ifndef FDL_PACKING_H
#define FDL_PACKING_H

#include "dense/product.h"
#include "simd/bfloat16.h"
#include "simd/shuffle.h"

/* A block of a or b. It has `width` rows of a, or columns of b, that are each `depth` terms long.
 */
typedef struct {
    const real *data;
    size_t width, depth;
    size_t width_stride, depth_stride;
} operand;

INLINE operand slice_width(operand whole, size_t first, size_t most) {
    whole.data += first * whole.width_stride;
    whole.width = smaller(whole.width - first, most);
    return whole;
}

INLINE operand slice_depth(operand whole, size_t first, size_t most) {
    whole.data += first * whole.depth_stride;
    whole.depth = smaller(whole.depth - first, most);
    return whole;
}

/* How many steps the tile takes for `depth` terms. As pairs, step k holds terms k and k + steps. */
INLINE size_t steps_for(size_t depth, fdl_operand_format format) {
    return format == FDL_BFLOAT16_PAIRS ? (depth + 1) / 2 : depth;
}

INLINE vec rounded(vec value, fdl_operand_format format) {
    return format == FDL_FULL_PRECISION ? value : round_to_bfloat16(value);
}

/* One step for LANES positions from `position` on. The width must be contiguous. */
INLINE vec load_across_width(operand from, size_t position, size_t step,
                             fdl_operand_format format) {
    vec first = load_within(from.data + step * from.depth_stride, position, from.width);
    if (format != FDL_BFLOAT16_PAIRS)
        return rounded(first, format);
    size_t partner = step + steps_for(from.depth, format);
    vec second = {0};
    if (partner < from.depth)
        second = load_within(from.data + partner * from.depth_stride, position, from.width);
    return make_pairs(first, second);
}

/* LANES steps from `step` on, for one position. The depth must be contiguous. */
INLINE vec load_along_depth(operand from, size_t position, size_t step, fdl_operand_format format) {
    const real *terms = from.data + position * from.width_stride;
    size_t steps = steps_for(from.depth, format);
    if (format != FDL_BFLOAT16_PAIRS)
        return rounded(load_within(terms, step, steps), format);
    return make_pairs(load_within(terms, step, steps),
                      load_within(terms, steps + step, from.depth));
}

/* The three ways to pack. Each pads what it writes with zeros, to whole vectors. */

/* Writes panels of `panel_width` positions, `panel_size` values apart, each as [step][position].
 * The width must be contiguous. */
INLINE void copy_panels(real *to, operand from, size_t panel_width, size_t panel_size,
                        fdl_operand_format format) {
    size_t steps = steps_for(from.depth, format);
    for (size_t step = 0; step < steps; step++) {
        real *panel = to + step * panel_width;
        for (size_t first = 0; first < from.width; first += panel_width, panel += panel_size)
            for (size_t i = 0; i < panel_width && first + i < from.width; i += LANES)
                store(panel + i, load_across_width(from, first + i, step, format), LANES);
    }
}

/* The same where the depth is contiguous. It rounds the number of steps up to a multiple of LANES.
 */
INLINE void transpose_panels(real *to, operand from, size_t panel_width, size_t panel_size,
                             fdl_operand_format format) {
    size_t steps = steps_for(from.depth, format);
    size_t full_steps = format == FDL_BFLOAT16_PAIRS ? from.depth / 2 : from.depth;
    for (size_t position = 0; position < from.width; position += LANES) {
        real *column = to + position / panel_width * panel_size + position % panel_width;
        bool all_lanes = position + LANES <= from.width;
        for (size_t step = 0; step < steps; step += LANES) {
            vec square[LANES];
            /* In the first branch, the compiler drops the bounds checks. */
            if (all_lanes && step + LANES <= full_steps) {
                UNROLL
                for (size_t i = 0; i < LANES; i++)
                    square[i] = load_along_depth(from, position + i, step, format);
            } else {
                UNROLL
                for (size_t i = 0; i < LANES; i++)
                    square[i] = position + i < from.width
                                    ? load_along_depth(from, position + i, step, format)
                                    : (vec){0};
            }
            transpose(square);
            UNROLL
            for (size_t i = 0; i < LANES; i++)
                store(column + (step + i) * panel_width, square[i], LANES);
        }
    }
}

/* Writes [position][step], with `stride` values from one position to the next. The depth must be
 * contiguous. */
INLINE void copy_lines(real *to, operand from, size_t stride, fdl_operand_format format) {
    size_t steps = steps_for(from.depth, format);
    for (size_t position = 0; position < from.width; position++, to += stride)
        for (size_t step = 0; step < steps; step += LANES)
            store(to + step, load_along_depth(from, position, step, format), LANES);
}

#endif
