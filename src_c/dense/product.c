/* The matrix product. A register tile of TILE_ROWS by PANEL_WIDTH outputs does the arithmetic: each
 * step multiplies one value from each of its rows of a by a few vectors from one row of b.
 *
 * A block of b is packed once and stays in the L2 cache. A strip of TILE_ROWS rows of a stays in
 * the L1 cache while the tile moves along that block. Each output adds its terms one by one, from
 * first to last. Only products too thin to fill a vector are done another way, as dot products. */
#include "dense/product.h"

#include "dense/packing.h"

enum {
    TILE_ROWS = FDL_TILE_ROWS,
    /* The sums take three quarters of the vector registers. */
    TILE_VECTORS = VECTOR_REGISTERS / 8,
    PANEL_WIDTH = TILE_VECTORS * LANES,

    /* A block of b has at most this many values, and at most these many columns and steps. */
    B_BLOCK_VALUES = (256 << 10) / sizeof(real),
    MAX_BLOCK_COLUMNS = 4096 / sizeof(real),
    MAX_BLOCK_STEPS = 512,
    /* A consumer streams through whole rows much faster than through parts of them. */
    WIDE_B_BLOCK_VALUES = 2 * B_BLOCK_VALUES,
    /* A deep block is made narrow, but not narrower than this: each block reads all of a again. */
    MIN_BLOCK_COLUMNS = 256,
    /* The rows of a that are packed together if they lie side by side: whole tiles and lines. */
    BAND_ROWS = 3 * LINE_VALUES,

    /* An operand whose steps are no further apart than this gains nothing from being packed. */
    MAX_COMPACT_ROW_BYTES = 512,
    /* A b that is read only once is read this many rows at a time, which prefetchers can follow. */
    STREAMED_ROWS = 16,
};

typedef struct {
    real b_block[WIDE_B_BLOCK_VALUES];
    real a_band[BAND_ROWS * MAX_BLOCK_STEPS];
    real c_strip[2 * TILE_ROWS * MAX_BLOCK_COLUMNS];
} workspace;

_Static_assert(sizeof(workspace) <= FDL_PRODUCT_SCRATCH_BYTES, "the workspace must fit");

INLINE size_t round_up(size_t count, size_t multiple) {
    return (count + multiple - 1) / multiple * multiple;
}

/* A multiple of `multiple` that cuts `total` into equal pieces of at most `most`. */
INLINE size_t even_share(size_t total, size_t most, size_t multiple) {
    if (total <= most)
        return round_up(total, multiple);
    size_t pieces = (total + most - 1) / most;
    return round_up((total + pieces - 1) / pieces, multiple);
}

/* The register tile */

typedef struct {
    const real *a, *b;
    real *c;
    size_t a_row_stride, a_step_stride, b_step_stride, c_row_stride;
    size_t steps;
    size_t last_lanes; /* How many lanes of the last vector in each row are outputs. */
    bool accumulate;   /* Whether c holds the sums of earlier terms. */
} tile;

INLINE void run_tile(const tile *t, size_t rows, size_t vectors, bool pairs) {
    const size_t a_row_stride = t->a_row_stride, a_step = t->a_step_stride;
    const size_t b_step = t->b_step_stride, c_row_stride = t->c_row_stride;
    const size_t last = vectors - 1, last_lanes = t->last_lanes;
    const real *a = t->a, *b = t->b;
    real *c = t->c;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (size_t i = 0; i < rows; i++) {
        UNROLL
        for (size_t j = 0; j < vectors; j++) {
            sums[i][j] = (vec){0};
            if (t->accumulate)
                sums[i][j] = load(c + i * c_row_stride + j * LANES, j < last ? LANES : last_lanes);
        }
    }
#pragma GCC unroll 2
    for (size_t step = t->steps; step; step--, a += a_step, b += b_step) {
        vec from_b[TILE_VECTORS];
        UNROLL
        for (size_t j = 0; j < vectors; j++)
            from_b[j] = load(b + j * LANES, LANES);
        UNROLL
        for (size_t i = 0; i < rows; i++) {
            vec from_a = splat(a[i * a_row_stride]);
            UNROLL
            for (size_t j = 0; j < vectors; j++)
                sums[i][j] = pairs ? multiply_add_pairs(from_a, from_b[j], sums[i][j])
                                   : multiply_add(from_a, from_b[j], sums[i][j]);
        }
    }
    UNROLL
    for (size_t i = 0; i < rows; i++) {
        UNROLL
        for (size_t j = 0; j < last; j++)
            store(c + i * c_row_stride + j * LANES, sums[i][j], LANES);
        if (last_lanes == LANES)
            store(c + i * c_row_stride + last * LANES, sums[i][last], LANES);
        else
            store(c + i * c_row_stride + last * LANES, sums[i][last], last_lanes);
    }
}

/* The sums stay in registers only if the tile's size is a constant, so each size is compiled. */
INLINE void run_tile_of_rows(const tile *t, size_t rows, size_t vectors, bool pairs) {
    if (TILE_VECTORS >= 4 && vectors == 4)
        run_tile(t, rows, smaller(4, TILE_VECTORS), pairs);
    else if (TILE_VECTORS >= 3 && vectors == 3)
        run_tile(t, rows, smaller(3, TILE_VECTORS), pairs);
    else if (vectors == 2)
        run_tile(t, rows, 2, pairs);
    else
        run_tile(t, rows, 1, pairs);
}

INLINE void run_tile_of_size(const tile *t, size_t rows, size_t vectors, bool pairs) {
    if (rows == 6)
        run_tile_of_rows(t, 6, vectors, pairs);
    else if (rows == 5)
        run_tile_of_rows(t, 5, vectors, pairs);
    else if (rows == 4)
        run_tile_of_rows(t, 4, vectors, pairs);
    else if (rows == 3)
        run_tile_of_rows(t, 3, vectors, pairs);
    else if (rows == 2)
        run_tile_of_rows(t, 2, vectors, pairs);
    else
        run_tile_of_rows(t, 1, vectors, pairs);
}

static NOINLINE void multiply_tile(const tile *t, size_t rows, size_t vectors, bool pairs) {
    if (HAS_BFLOAT16_PAIRS && pairs)
        run_tile_of_size(t, rows, vectors, true);
    else
        run_tile_of_size(t, rows, vectors, false);
}

/* Packing. These choose a format once, so that the loops in packing.h see a constant. */

#define WITH_CONSTANT_FORMAT(format, call)                                                         \
    do {                                                                                           \
        if (HAS_BFLOAT16_PAIRS && format == FDL_BFLOAT16_PAIRS)                                    \
            call(FDL_BFLOAT16_PAIRS);                                                              \
        else if (FDL_REAL_BITS == 32 && format != FDL_FULL_PRECISION)                              \
            call(FDL_BFLOAT16_EMULATED);                                                           \
        else                                                                                       \
            call(FDL_FULL_PRECISION);                                                              \
    } while (0)

static NOINLINE void pack_panels(real *to, operand from, size_t panel_width, size_t panel_size,
                                 fdl_operand_format format) {
#define COPY(constant) copy_panels(to, from, panel_width, panel_size, constant)
#define TRANSPOSE(constant) transpose_panels(to, from, panel_width, panel_size, constant)
    if (from.width_stride == 1)
        WITH_CONSTANT_FORMAT(format, COPY);
    else
        WITH_CONSTANT_FORMAT(format, TRANSPOSE);
}

static NOINLINE void pack_lines(real *to, operand from, size_t stride, fdl_operand_format format) {
#define COPY_LINES(constant) copy_lines(to, from, stride, constant)
    WITH_CONSTANT_FORMAT(format, COPY_LINES);
}

/* Blocks */

/* One block of b against all rows of a. */
typedef struct {
    const fdl_product *product;
    workspace *work;
    fdl_range rows, columns;
    operand a, b;
    bool is_first, is_last; /* Among the blocks along the depth. */
    bool is_packed;         /* Otherwise the tile reads b itself. */
    size_t panel_width, panel_size;
} block;

/* Moves the tile along the block, for the rows of `a` that start at row `row` of the product. */
INLINE void multiply_strip(const block *in, operand a, size_t row) {
    const fdl_product *product = in->product;
    const size_t width = in->b.width;
    const bool consumes = product->consume && in->is_last;
    fdl_matrix c = product->c;
    c.data += (row * c.row_stride + in->columns.first) * sizeof(real);
    if (consumes && in->is_first) /* The result need never reach memory. */
        c = (fdl_matrix){(char *)in->work->c_strip, width, 1};
    tile t = {
        .a = a.data,
        .b = in->is_packed ? in->work->b_block : in->b.data,
        .b_step_stride = in->is_packed ? in->panel_width : in->b.depth_stride,
        .a_row_stride = a.width_stride,
        .a_step_stride = a.depth_stride,
        .c_row_stride = c.row_stride,
        .steps = steps_for(in->b.depth, product->format),
        .accumulate = !in->is_first,
    };
    const size_t panel_stride = in->is_packed ? in->panel_size : in->panel_width;
    for (size_t column = 0; column < width; column += in->panel_width, t.b += panel_stride) {
        size_t columns = smaller(in->panel_width, width - column);
        size_t vectors = (columns + LANES - 1) / LANES;
        t.c = (real *)c.data + column;
        t.last_lanes = columns - (vectors - 1) * LANES;
        if (consumes && product->before_tile)
            product->before_tile(product->context, a.width * columns);
        multiply_tile(&t, a.width, vectors, product->format == FDL_BFLOAT16_PAIRS);
    }
    if (consumes)
        product->consume(product->context, c, (fdl_range){row, row + a.width}, in->columns);
}

/* Tiles of 1 or 2 rows wait on their loads, so the last two strips share their rows evenly. */
INLINE size_t strip_height(size_t rows_left) {
    bool shares = rows_left > TILE_ROWS && rows_left <= TILE_ROWS + 2;
    return shares ? (rows_left + 1) / 2 : TILE_ROWS;
}

static void multiply_block(const block *in) {
    const fdl_operand_format format = in->product->format;
    const bool rows_are_adjacent = in->a.depth_stride != 1;
    const size_t step_bytes = in->a.depth_stride * sizeof(real);
    /* Steps that lie far apart are slow to read, but only a wide block repays packing them. */
    const bool repays_packing =
        step_bytes % FDL_COLLIDING_STRIDE == 0 ||
        (step_bytes > MAX_COMPACT_ROW_BYTES && in->b.width >= 2 * PANEL_WIDTH);
    const bool packs_bands = rows_are_adjacent && (format != FDL_FULL_PRECISION || repays_packing);
    const size_t band_rows = packs_bands ? BAND_ROWS : in->a.width;
    real *packed = in->work->a_band;
    for (size_t first = 0; first < in->a.width; first += band_rows) {
        operand band = slice_width(in->a, first, band_rows);
        if (packs_bands) {
            pack_panels(packed, band, BAND_ROWS, 0, format);
            band = (operand){packed, band.width, band.depth, 1, BAND_ROWS};
        }
        for (size_t row = 0; row < band.width;) {
            operand strip = slice_width(band, row, strip_height(band.width - row));
            if (!rows_are_adjacent && format != FDL_FULL_PRECISION) {
                size_t stride = round_up(steps_for(strip.depth, format), LINE_VALUES);
                pack_lines(packed, strip, stride, format);
                strip = (operand){packed, strip.width, strip.depth, stride, 1};
            }
            multiply_strip(in, strip, in->rows.first + first + row);
            row += strip.width;
        }
    }
}

INLINE operand rows_of_a(const fdl_product *product, fdl_range rows) {
    operand a = {(const real *)product->a.data, product->rows, product->depth,
                 product->a.row_stride, product->a.column_stride};
    return slice_width(a, rows.first, rows.end - rows.first);
}

INLINE operand columns_of_b(const fdl_product *product, fdl_range columns) {
    operand b = {(const real *)product->b.data, product->columns, product->depth,
                 product->b.column_stride, product->b.row_stride};
    return slice_width(b, columns.first, columns.end - columns.first);
}

/* How b is cut into blocks. */
typedef struct {
    size_t width, depth;
    size_t padded_steps;   /* The room that a packed panel has for each column. */
    size_t depth_in_place; /* The terms before this one are read from b itself. */
} blocking;

/* The tile reads whole vectors, and so may read on into the next rows of b. It does not use those
 * values, but they must exist, which rules out the last few rows. */
INLINE size_t rows_safe_to_overread(operand b) {
    size_t overread = round_up(b.width, LANES) - b.width;
    size_t unsafe = overread ? (overread + b.depth_stride - 1) / b.depth_stride : 0;
    return b.depth - smaller(unsafe, b.depth);
}

static blocking plan_blocks(const fdl_product *product, size_t rows, operand b) {
    const fdl_operand_format format = product->format;
    size_t padded_width = round_up(smaller(b.width, MIN_BLOCK_COLUMNS), PANEL_WIDTH);
    size_t most_terms = smaller(B_BLOCK_VALUES / padded_width / LANES * LANES, MAX_BLOCK_STEPS);
    /* Blocks decide which terms pair up, so their depth must not depend on the width. */
    if (format == FDL_BFLOAT16_PAIRS)
        most_terms = 2 * B_BLOCK_VALUES / MIN_BLOCK_COLUMNS;

    blocking plan = {0};
    if (b.width_stride == 1 && format == FDL_FULL_PRECISION) {
        bool is_compact = b.depth_stride * sizeof(real) <= MAX_COMPACT_ROW_BYTES;
        bool is_read_once = rows <= 2 * TILE_ROWS;
        /* Tall products would pay for the extra block of the last rows, at every strip. */
        if ((is_compact && b.width % LANES == 0) || is_read_once)
            plan.depth_in_place = rows_safe_to_overread(b);
        if (is_read_once && !is_compact)
            most_terms = STREAMED_ROWS;
    }
    plan.depth = even_share(b.depth, most_terms, 1);
    plan.padded_steps = round_up(steps_for(plan.depth, format), LANES);
    size_t most_values = product->consume ? WIDE_B_BLOCK_VALUES : B_BLOCK_VALUES;
    size_t most_columns = smaller(most_values / plan.padded_steps, MAX_BLOCK_COLUMNS);
    plan.width = even_share(b.width, most_columns / PANEL_WIDTH * PANEL_WIDTH, PANEL_WIDTH);
    return plan;
}

static void multiply_in_tiles(const fdl_product *product, fdl_range rows, fdl_range columns,
                              workspace *work) {
    const operand a = rows_of_a(product, rows), b = columns_of_b(product, columns);
    const blocking plan = plan_blocks(product, a.width, b);
    for (size_t column = 0; column < b.width; column += plan.width) {
        for (size_t term = 0, terms; term < b.depth; term += terms) {
            bool in_place = term < plan.depth_in_place;
            terms = smaller((in_place ? plan.depth_in_place : b.depth) - term, plan.depth);
            block in = {
                .product = product,
                .work = work,
                .rows = rows,
                .a = slice_depth(a, term, terms),
                .b = slice_depth(slice_width(b, column, plan.width), term, terms),
                .is_first = term == 0,
                .is_last = term + terms == b.depth,
                .is_packed = !in_place,
            };
            in.columns = (fdl_range){columns.first + column, columns.first + column + in.b.width};
            in.panel_width = even_share(in.b.width, PANEL_WIDTH, LANES);
            in.panel_size = in.panel_width * plan.padded_steps;
            if (in.is_packed)
                pack_panels(work->b_block, in.b, in.panel_width, in.panel_size, product->format);
            multiply_block(&in);
        }
    }
}

/* Thin products */

enum {
    /* Dot products are done this many at a time from the long operand, and from the short one. */
    DOT_LONG = 4,
    DOT_SHORT = VECTOR_REGISTERS / 2 / DOT_LONG / LINE_VECTORS > 1 ? 4 : 1,
    DOT_DEPTH = 8192 / sizeof(real),
};

/* Sets or adds to c[i * long_stride + j * short_stride], for lines i of `many` and j of `few`. */
INLINE void dot_tile(operand many, operand few, size_t shorts, real *c, size_t long_stride,
                     size_t short_stride, bool accumulate, fdl_operand_format format) {
    line sums[DOT_LONG][DOT_SHORT] = {0};
    const real *lines[DOT_LONG];
    for (size_t i = 0; i < DOT_LONG; i++) /* Past the last line, it is computed again. */
        lines[i] = many.data + smaller(i, many.width - 1) * many.width_stride;
    for (size_t term = 0; term < many.depth; term += LINE_VALUES) {
        bool is_whole = term + LINE_VALUES <= many.depth;
        UNROLL
        for (size_t part = 0; part < LINE_VECTORS; part++) {
            size_t k = term + part * LANES;
            vec values[DOT_LONG];
            UNROLL
            for (size_t i = 0; i < DOT_LONG; i++)
                values[i] =
                    is_whole ? load(lines[i] + k, LANES) : load_within(lines[i], k, many.depth);
            UNROLL
            for (size_t j = 0; j < shorts; j++) {
                vec other = load(few.data + j * few.width_stride + k, LANES);
                UNROLL
                for (size_t i = 0; i < DOT_LONG; i++)
                    sums[i][j].part[part] =
                        multiply_add(rounded(values[i], format), other, sums[i][j].part[part]);
            }
        }
    }
    UNROLL
    for (size_t i = 0; i < DOT_LONG; i++) {
        UNROLL
        for (size_t j = 0; j < shorts; j++)
            if (i < many.width) {
                real *output = c + i * long_stride + j * short_stride;
                *output = sum_line(sums[i][j]) + (accumulate ? *output : 0);
            }
    }
}

INLINE void dot_block(operand many, operand few, real *c, size_t long_stride, size_t short_stride,
                      bool accumulate, fdl_operand_format format) {
    for (size_t i = 0; i < many.width; i += DOT_LONG) {
        operand some = slice_width(many, i, DOT_LONG);
        for (size_t j = 0, shorts; j < few.width; j += shorts) {
            operand rest = slice_width(few, j, DOT_SHORT);
            real *output = c + i * long_stride + j * short_stride;
            shorts = rest.width;
            if (DOT_SHORT == 1 || shorts == 1)
                dot_tile(some, rest, 1, output, long_stride, short_stride, accumulate, format);
            else if (shorts == 2)
                dot_tile(some, rest, smaller(2, DOT_SHORT), output, long_stride, short_stride,
                         accumulate, format);
            else if (shorts == 3)
                dot_tile(some, rest, smaller(3, DOT_SHORT), output, long_stride, short_stride,
                         accumulate, format);
            else
                dot_tile(some, rest, DOT_SHORT, output, long_stride, short_stride, accumulate,
                         format);
        }
    }
}

/* Copies the short operand into contiguous lines, padded with zeros to whole cache lines. */
static operand pack_short_operand(real *to, operand from, fdl_operand_format format) {
    size_t stride = round_up(from.depth, LINE_VALUES);
    for (size_t j = 0; j < from.width; j++) {
        const real *terms = from.data + j * from.width_stride;
        real *packed = to + j * stride;
        memset(packed + stride - LINE_VALUES, 0, CACHE_LINE);
        if (from.depth_stride == 1)
            memcpy(packed, terms, from.depth * sizeof(real));
        else
            for (size_t k = 0; k < from.depth; k++)
                packed[k] = terms[k * from.depth_stride];
        for (size_t k = 0; format != FDL_FULL_PRECISION && k < stride; k += LANES)
            store(packed + k, round_to_bfloat16(load(packed + k, LANES)), LANES);
    }
    return (operand){to, from.width, from.depth, stride, 1};
}

/* The depth of `many` is contiguous. Each sum keeps one partial sum per value of a cache line. */
static void multiply_as_dots(operand many, operand few, real *c, size_t long_stride,
                             size_t short_stride, fdl_operand_format format, workspace *work) {
    for (size_t term = 0; term < many.depth; term += DOT_DEPTH) {
        operand packed =
            pack_short_operand(work->b_block, slice_depth(few, term, DOT_DEPTH), format);
        operand lines = slice_depth(many, term, DOT_DEPTH);
        if (FDL_REAL_BITS == 32 && format != FDL_FULL_PRECISION)
            dot_block(lines, packed, c, long_stride, short_stride, term > 0, FDL_BFLOAT16_EMULATED);
        else
            dot_block(lines, packed, c, long_stride, short_stride, term > 0, FDL_FULL_PRECISION);
    }
}

/* Computes the transpose of c, whose long side then fills the vectors, and copies it into c. */
static void multiply_transposed(const fdl_product *product, fdl_range rows, fdl_range columns,
                                workspace *work) {
    const size_t width = columns.end - columns.first;
    for (size_t first = rows.first; first < rows.end; first += MAX_BLOCK_COLUMNS) {
        size_t height = smaller(rows.end - first, MAX_BLOCK_COLUMNS);
        fdl_product swapped = {
            .rows = width,
            .columns = height,
            .depth = product->depth,
            .a = fdl_transposed(product->b),
            .b = fdl_transposed(product->a),
            .c = {(char *)work->c_strip, round_up(height, LANES), 1},
            .format = product->format,
        };
        swapped.a.data += columns.first * swapped.a.row_stride * sizeof(real);
        swapped.b.data += first * swapped.b.column_stride * sizeof(real);
        multiply_in_tiles(&swapped, (fdl_range){0, width}, (fdl_range){0, height}, work);
        real *c = (real *)product->c.data + first * product->c.row_stride + columns.first;
        for (size_t j = 0; j < width; j++)
            for (size_t i = 0; i < height; i++)
                c[i * product->c.row_stride + j] = work->c_strip[j * swapped.c.row_stride + i];
    }
}

/* Whether to take dot products of the lines of a long operand with those of a short one. They sum
 * in another order than the tile, so this may depend only on the whole product. */
INLINE bool suits_dots(operand many, operand few) {
    /* Each output ends with a sum across lanes, which only a deep product repays. */
    if (many.depth_stride != 1 || many.depth < 8 * few.width + 8)
        return false;
    if (few.depth_stride == 1) /* The tile would first have to transpose b. */
        return few.width <= FDL_MAX_DOT_SIDE;
    /* The short operand is copied a value at a time. The lanes that the tile would waste pay that.
     */
    return few.width <= LINE_VALUES * 3 / 4 &&
           many.width * (LINE_VALUES - few.width) > LINE_VALUES * few.width;
}

/* Whether a few columns would leave so many lanes empty that the transposed product is faster. */
INLINE bool suits_transposing(operand a, operand b) {
    if (b.width > LANES * 3 / 4 || a.width <= b.width)
        return false;
    if (a.width_stride != 1) /* Then a would have to be transposed too. */
        return b.width <= LANES / 4;
    /* Copying an output costs about as much as 3 steps of a vector. */
    return b.width == 1 || b.depth * (LANES - b.width) >= 3 * b.width;
}

static void multiply(const fdl_product *product, fdl_range rows, fdl_range columns, char *scratch) {
    workspace *work = (workspace *)scratch;
    const operand a = rows_of_a(product, rows), b = columns_of_b(product, columns);
    const size_t c_stride = product->c.row_stride;
    real *c = (real *)product->c.data + rows.first * c_stride + columns.first;
    const operand whole_a = rows_of_a(product, (fdl_range){0, product->rows});
    const operand whole_b = columns_of_b(product, (fdl_range){0, product->columns});
    const bool few_columns = suits_dots(whole_a, whole_b), few_rows = suits_dots(whole_b, whole_a);

    if (few_columns && (!few_rows || product->columns <= product->rows)) {
        multiply_as_dots(a, b, c, c_stride, 1, product->format, work);
    } else if (few_rows) {
        multiply_as_dots(b, a, c, 1, c_stride, product->format, work);
    } else if (suits_transposing(a, b)) {
        multiply_transposed(product, rows, columns, work);
    } else {
        multiply_in_tiles(product, rows, columns, work);
        return; /* It has passed each strip to the consumer already. */
    }
    if (product->consume)
        product->consume(product->context, (fdl_matrix){(char *)c, c_stride, 1}, rows, columns);
}

const fdl_product_loops FDL_TABLE = {.multiply = multiply};
