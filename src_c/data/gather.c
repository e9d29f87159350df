#include "data/gather.h"

#include "simd/simd.h"

/* How far prefetching runs ahead of copying: at most so many rows, or about so many bytes. */
enum { AHEAD_ROWS = 32, AHEAD_BYTES = 4096 };

INLINE const char *source_row(const fdl_rows *rows, const char *source, int64_t index) {
    size_t row = (size_t)index + (index < 0 ? rows->source_rows : 0);
    /* Indices were checked, but another thread may have changed them since. */
    return source + (ptrdiff_t)smaller(row, rows->source_rows - 1) * rows->source_stride;
}

/* Copies between `piece` and 2 * `piece` bytes, as two moves of constant size that may overlap. */
INLINE void copy_short(char *to, const char *from, size_t bytes, size_t piece) {
    memcpy(to, from, piece);
    if (bytes != piece)
        memcpy(to + bytes - piece, from + bytes - piece, piece);
}

/* Copies a cache line or more, and prefetches as many bytes of the row at `later`. */
INLINE void copy_long(char *to, const char *from, size_t bytes, const char *later, bool streaming) {
    size_t i = -(uintptr_t)to % CACHE_LINE;
    if (i)
        memcpy(to, from, CACHE_LINE);
    for (; i + CACHE_LINE <= bytes; i += CACHE_LINE) {
        __builtin_prefetch(later + i);
        for (size_t k = i; k < i + CACHE_LINE; k += VECTOR_BYTES) {
            vec value;
            memcpy(&value, from + k, sizeof value);
            if (streaming)
                stream((real *)(to + k), value);
            else
                memcpy(to + k, &value, sizeof value);
        }
    }
    __builtin_prefetch(later + bytes - 1);
    if (i < bytes)
        memcpy(to + bytes - CACHE_LINE, from + bytes - CACHE_LINE, CACHE_LINE);
}

typedef struct {
    fdl_rows rows;
    char *target;
    const char *source;
    const int64_t *indices;
    size_t count, readable;
} gather_job;

/* `piece` is a constant: the largest power of 2 in a cell, or 0 for a long cell. */
INLINE void copy_rows(gather_job job, size_t cells, size_t bytes, size_t piece) {
    const fdl_rows *rows = &job.rows;
    size_t ahead = piece ? AHEAD_ROWS : smaller(AHEAD_ROWS, AHEAD_BYTES / bytes + 1);
    for (size_t i = 0; i < job.count; i++) {
        char *to = job.target + (ptrdiff_t)i * rows->target_stride;
        const char *from = source_row(rows, job.source, job.indices[i]);
        const char *later = from;
        if (rows->prefetching) {
            later = source_row(rows, job.source, job.indices[smaller(i + ahead, job.readable - 1)]);
            for (size_t k = 0; k <= piece; k += CACHE_LINE)
                __builtin_prefetch(later + smaller(k, bytes - 1));
            if (piece >= 16) /* Likely to straddle another line. */
                __builtin_prefetch(later + bytes - 1);
        }
        for (size_t cell = 0; cell < cells; cell++) {
            if (piece)
                copy_short(to, from, bytes, piece);
            else /* A very long row would push a later one out of the cache again. */
                copy_long(to, from, bytes, bytes > 4 * AHEAD_BYTES ? from : later, rows->streaming);
            to += rows->target_cell_stride;
            from += rows->source_cell_stride;
            later += rows->source_cell_stride;
        }
    }
}

INLINE void copy_short_rows(gather_job job, size_t piece) {
    if (job.rows.cell_bytes != piece)
        copy_rows(job, job.rows.cells, job.rows.cell_bytes, piece);
    else if (job.rows.cells != 1)
        copy_rows(job, job.rows.cells, piece, piece);
    else
        copy_rows(job, 1, piece, piece);
}

static void gather(const fdl_rows *rows, char *target, const char *source, const int64_t *indices,
                   size_t count, size_t readable) {
    const gather_job job = {*rows, target, source, indices, count, readable};
    size_t bytes = rows->cell_bytes;
    if (bytes >= 256)
        copy_rows(job, rows->cells, bytes, 0);
    else if (bytes >= 128)
        copy_short_rows(job, 128);
    else if (bytes >= 64)
        copy_short_rows(job, 64);
    else if (bytes >= 32)
        copy_short_rows(job, 32);
    else if (bytes >= 16)
        copy_short_rows(job, 16);
    else if (bytes >= 8)
        copy_short_rows(job, 8);
    else if (bytes >= 4)
        copy_short_rows(job, 4);
    else if (bytes >= 2)
        copy_short_rows(job, 2);
    else
        copy_short_rows(job, 1);
    if (rows->streaming)
        finish_streaming();
}

static bool in_range(const int64_t *indices, size_t count, size_t rows) {
    uint64_t outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= (uint64_t)indices[i] + rows >= 2 * rows;
    return !outside;
}

const fdl_gather_loops FDL_TABLE = {.gather = gather, .in_range = in_range};
