#include "dense/inputs.h"

#include "simd/shuffle.h"

/* Dense rows */

INLINE double half_to_double(uint16_t bits) {
    /* Placed in a float32's fields, the magnitude is right but for the exponent's bias. */
    uint32_t fields = (uint32_t)(bits & 0x7FFF) << 13;
    if ((bits & 0x7C00) == 0x7C00) /* Infinity or NaN. */
        fields |= 0x7F800000;
    float unscaled;
    memcpy(&unscaled, &fields, sizeof unscaled);
    return (bits & 0x8000 ? -0x1p112 : 0x1p112) * unscaled;
}

/* Each type's name, its C type, and the function or cast that turns it into a double. */
#define NUMBER_TYPES(X)                                                                            \
    X(FDL_UINT8, uint8_t, (double))                                                                \
    X(FDL_UINT16, uint16_t, (double))                                                              \
    X(FDL_UINT32, uint32_t, (double))                                                              \
    X(FDL_UINT64, uint64_t, (double))                                                              \
    X(FDL_INT8, int8_t, (double))                                                                  \
    X(FDL_INT16, int16_t, (double))                                                                \
    X(FDL_INT32, int32_t, (double))                                                                \
    X(FDL_INT64, int64_t, (double))                                                                \
    X(FDL_HALF, uint16_t, half_to_double)                                                          \
    X(FDL_SINGLE, float, (double))                                                                 \
    X(FDL_DOUBLE, double, (double))                                                                \
    X(FDL_LONG_DOUBLE, long double, (double))

INLINE void copy_bytes(void *to, const char *from, size_t size, bool reversed) {
    if (!reversed)
        memcpy(to, from, size);
    for (size_t i = 0; reversed && i < size; i++)
        ((char *)to)[i] = from[size - 1 - i];
}

INLINE double read_number(const char *address, fdl_number_type type, bool byte_swapped) {
#define READ(name, c_type, to_double)                                                              \
    if (type == name) {                                                                            \
        c_type value;                                                                              \
        copy_bytes(&value, address, sizeof value, byte_swapped);                                   \
        return to_double(value);                                                                   \
    }
    NUMBER_TYPES(READ)
    return 0;
}

/* A row of the data set, or a part of a column. */
typedef struct {
    const char *data;
    ptrdiff_t stride;
    size_t size;
    const double *mean, *scale;
    bool is_column; /* Then one mean and one scale serve for all its values. */
} run;

INLINE void convert_values(real *restrict to, run from, fdl_number_type type, bool byte_swapped) {
#define NUMBER(i) read_number(from.data + (ptrdiff_t)(i) * from.stride, type, byte_swapped)
    if (!from.mean)
        for (size_t i = 0; i < from.size; i++)
            to[i] = NUMBER(i);
    else if (from.is_column)
        for (size_t i = 0; i < from.size; i++)
            to[i] = (NUMBER(i) - *from.mean) * *from.scale;
    else
        for (size_t i = 0; i < from.size; i++)
            to[i] = (NUMBER(i) - from.mean[i]) * from.scale[i];
}

/* A contiguous run gets a loop for its own type, which the compiler vectorizes. */
static void convert(real *restrict to, run from, fdl_number_type type, bool byte_swapped) {
#define CONVERT_CONTIGUOUS(name, c_type, to_double)                                                \
    if (type == name && from.stride == sizeof(c_type) && !byte_swapped) {                          \
        from.stride = sizeof(c_type);                                                              \
        convert_values(to, from, name, false);                                                     \
        return;                                                                                    \
    }
    NUMBER_TYPES(CONVERT_CONTIGUOUS)
    convert_values(to, from, type, byte_swapped);
}

INLINE const char *address_of_row(const fdl_dense_rows *from, fdl_batch batch, size_t example) {
    return from->data + (ptrdiff_t)fdl_row_of(batch, example) * from->row_stride;
}

static void gather_columns(const fdl_dense_rows *from, fdl_batch batch, fdl_range examples,
                           fdl_matrix to) {
    for (size_t column = 0; column < from->columns; column++) {
        run values = {
            .data = address_of_row(from, batch, examples.first) +
                    (ptrdiff_t)column * from->column_stride,
            .stride = from->row_stride,
            .size = examples.end - examples.first,
            .mean = from->mean ? from->mean + column : NULL,
            .scale = from->mean ? from->scale + column : NULL,
            .is_column = true,
        };
        real *target = (real *)to.data + column * to.column_stride + examples.first;
        convert(target, values, from->type, from->byte_swapped);
    }
}

/* Rows of a shuffled batch are far apart, so each one's start would be a miss in every cache. */
INLINE void prefetch_row(const fdl_dense_rows *from, fdl_batch batch, size_t example) {
    enum { MOST_BYTES = 4096 };
    const char *row = address_of_row(from, batch, example);
    size_t bytes = from->column_stride > 0 ? from->columns * from->column_stride : 1;
    for (size_t i = 0; i < smaller(bytes, MOST_BYTES); i += CACHE_LINE)
        __builtin_prefetch(row + i);
}

static void gather_rows(const fdl_dense_rows *from, fdl_batch batch, fdl_range examples,
                        fdl_matrix to) {
    enum { VALUES_AHEAD = 512 };
    const size_t rows_ahead = 2 + VALUES_AHEAD / (from->columns + LINE_VALUES);
    size_t prefetched = examples.first;
    for (size_t example = examples.first; example < examples.end; example++) {
        for (; batch.rows && prefetched < smaller(example + rows_ahead, examples.end); prefetched++)
            prefetch_row(from, batch, prefetched);
        run values = {
            .data = address_of_row(from, batch, example),
            .stride = from->column_stride,
            .size = from->columns,
            .mean = from->mean,
            .scale = from->scale,
        };
        real *target = (real *)to.data + example * to.row_stride;
        convert(target, values, from->type, from->byte_swapped);
    }
}

/* The sum only has to bound the values, so its rounding does not matter. */
static double rough_sum_of_squares(const real *values, size_t runs, size_t stride, size_t length) {
    enum { CHAINS = 4 }; /* Independent sums hide the latency of an addition. */
    line sums[CHAINS] = {0};
    for (size_t run = 0; run < runs; run += CHAINS)
        for (size_t i = 0; i < length; i += LINE_VALUES) {
            UNROLL
            for (size_t k = 0; k < CHAINS; k++)
                if (run + k < runs)
                    add_squares(&sums[k], values + (run + k) * stride, i, length);
        }
    return (double)sum_line(sums[0]) + sum_line(sums[1]) + sum_line(sums[2]) + sum_line(sums[3]);
}

static double gather(const fdl_dense_rows *from, fdl_batch batch, fdl_range examples,
                     fdl_matrix to) {
    const real *first = (real *)to.data + examples.first * to.row_stride;
    const size_t count = examples.end - examples.first;
    if (to.column_stride == 1) {
        gather_rows(from, batch, examples, to);
        return rough_sum_of_squares(first, count, to.row_stride, from->columns);
    }
    gather_columns(from, batch, examples, to);
    return rough_sum_of_squares(first, from->columns, to.column_stride, count);
}

/* Sparse rows. They work on a group of units at a time. If each input's weights are contiguous, a
 * non-zero then takes a few vector operations on adjacent cache lines. */

enum { GROUP_VECTORS = 4, GROUP_UNITS = GROUP_VECTORS * LANES };

INLINE size_t index_at(const fdl_sparse_rows *from, const char *indices, size_t i) {
    return from->wide_indices ? ((const int64_t *)indices)[i] : ((const int32_t *)indices)[i];
}

INLINE real value_at(const fdl_sparse_rows *from, size_t i) {
    const char *address = from->values + (ptrdiff_t)i * from->value_stride;
    if (from->type == (FDL_REAL_BITS == 32 ? FDL_SINGLE : FDL_DOUBLE) && !from->byte_swapped)
        return *(const unaligned_real *)address;
    return read_number(address, from->type, from->byte_swapped);
}

INLINE fdl_range entries_of(const fdl_sparse_rows *from, fdl_batch batch, size_t example) {
    size_t row = fdl_row_of(batch, example);
    return (fdl_range){index_at(from, from->row_starts, row),
                       index_at(from, from->row_starts, row + 1)};
}

INLINE real *element(fdl_matrix matrix, size_t row, size_t column) {
    return (real *)matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

/* Reads one vector of a group of `units` values that lie `stride` apart. */
INLINE vec load_part(const real *group, size_t stride, size_t part, size_t units) {
    if (stride == 1)
        return load_within(group, part * LANES, units);
    vec values = {0};
    for (size_t k = part * LANES; k < smaller(units, (part + 1) * LANES); k++)
        values[k % LANES] = group[k * stride];
    return values;
}

INLINE void store_part(real *group, size_t stride, size_t part, size_t units, vec values) {
    const size_t first = part * LANES, end = smaller(units, first + LANES);
    if (stride == 1 && first + LANES <= units)
        store(group + first, values, LANES);
    else if (stride == 1 && first < end)
        store(group + first, values, end - first);
    else
        for (size_t k = first; k < end; k++)
            group[k * stride] = values[k % LANES];
}

INLINE void multiply_group(const fdl_sparse_rows *from, fdl_batch batch, fdl_matrix weights,
                           size_t unit, size_t units, fdl_matrix products) {
    for (size_t example = 0; example < batch.size; example++) {
        vec sums[GROUP_VECTORS] = {0};
        fdl_range entries = entries_of(from, batch, example);
        for (size_t i = entries.first; i < entries.end; i++) {
            const vec value = splat(value_at(from, i));
            const real *column = element(weights, unit, index_at(from, from->columns, i));
            UNROLL
            for (size_t part = 0; part < GROUP_VECTORS; part++) {
                vec weight = load_part(column, weights.row_stride, part, units);
                sums[part] = multiply_add(value, weight, sums[part]);
            }
        }
        UNROLL
        for (size_t part = 0; part < GROUP_VECTORS; part++)
            store_part(element(products, unit, example), products.row_stride, part, units,
                       sums[part]);
    }
}

static double sparse_forward(const fdl_sparse_rows *from, fdl_batch batch, fdl_matrix weights,
                             fdl_range units, fdl_matrix products) {
    /* The usual case gets its own copy of the loop, in which these are constants. */
    const fdl_matrix contiguous = {weights.data, 1, weights.column_stride};
    for (size_t unit = units.first; unit < units.end; unit += GROUP_UNITS) {
        size_t count = smaller(units.end - unit, GROUP_UNITS);
        if (count == GROUP_UNITS && weights.row_stride == 1)
            multiply_group(from, batch, contiguous, unit, GROUP_UNITS, products);
        else
            multiply_group(from, batch, weights, unit, count, products);
    }
    double squares = 0;
    for (size_t example = 0; example < batch.size; example++) {
        fdl_range entries = entries_of(from, batch, example);
        for (size_t i = entries.first; i < entries.end; i++)
            squares += (double)value_at(from, i) * value_at(from, i);
    }
    return squares;
}

INLINE void scatter_group(const fdl_sparse_rows *from, fdl_batch batch,
                          fdl_matrix product_gradients, size_t unit, size_t units, fdl_range inputs,
                          fdl_matrix gradient) {
    for (size_t example = 0; example < batch.size; example++) {
        const real *of_example = element(product_gradients, unit, example);
        vec factors[GROUP_VECTORS];
        UNROLL
        for (size_t part = 0; part < GROUP_VECTORS; part++)
            factors[part] = load_part(of_example, product_gradients.row_stride, part, units);
        fdl_range entries = entries_of(from, batch, example);
        for (size_t i = entries.first; i < entries.end; i++) {
            const size_t input = index_at(from, from->columns, i);
            if (input < inputs.first || input >= inputs.end)
                continue;
            const vec value = splat(value_at(from, i));
            real *column = element(gradient, unit, input);
            UNROLL
            for (size_t part = 0; part < GROUP_VECTORS; part++) {
                vec sum = load_part(column, gradient.row_stride, part, units);
                store_part(column, gradient.row_stride, part, units,
                           multiply_add(value, factors[part], sum));
            }
        }
    }
}

static void sparse_gradient(const fdl_sparse_rows *from, fdl_batch batch,
                            fdl_matrix product_gradients, fdl_range units, fdl_range inputs,
                            fdl_matrix gradient) {
    const fdl_matrix contiguous = {gradient.data, 1, gradient.column_stride};
    for (size_t unit = units.first; unit < units.end; unit += GROUP_UNITS) {
        size_t count = smaller(units.end - unit, GROUP_UNITS);
        if (count == GROUP_UNITS && gradient.row_stride == 1)
            scatter_group(from, batch, product_gradients, unit, GROUP_UNITS, inputs, contiguous);
        else
            scatter_group(from, batch, product_gradients, unit, count, inputs, gradient);
    }
}

const fdl_input_loops FDL_TABLE = {
    .gather = gather,
    .sparse_forward = sparse_forward,
    .sparse_gradient = sparse_gradient,
};
