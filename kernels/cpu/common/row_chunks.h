/* Walking tfan_rows on the CPU: a row is read in fp32 chunks that fit the stack. */
#pragma once

#include "elements.h"
#include "shared/rows.h"
#include "tasks.h"

enum { CHUNK = 512 };

typedef struct {
    int64_t first;
    int count; /* 0 past the row's end */
} chunk;

static inline chunk next_chunk(chunk part, int64_t cols) {
    const int64_t first = part.first + part.count;
    return (chunk){first, (int)min_i64(CHUNK, cols - first)};
}

static inline chunk first_chunk(int64_t cols) { return next_chunk((chunk){0, 0}, cols); }

static inline void load_chunk(float *to, const tfan_rows *from, row_index row, chunk part) {
    widen(to, element_at(row_start(from, row), from->dtype, part.first), from->dtype, part.count);
}

static inline void store_chunk(const tfan_rows *to, row_index row, chunk part, const float *from) {
    narrow(element_at(row_start(to, row), to->dtype, part.first), to->dtype, from, part.count);
}

/* These do without the copy where the data are fp32 already, and else use `buffer`. */
static inline const float *view_chunk(float *buffer, const void *row, tfan_dtype dtype,
                                      chunk part) {
    if (dtype == TFAN_F32) return (const float *)row + part.first;
    widen(buffer, element_at(row, dtype, part.first), dtype, part.count);
    return buffer;
}

static inline const float *view_row_chunk(float *buffer, const tfan_rows *from, row_index row,
                                          chunk part) {
    return view_chunk(buffer, row_start(from, row), from->dtype, part);
}

/* Where to put the values for finish_chunk. */
static inline float *chunk_target(float *buffer, const tfan_rows *to, row_index row, chunk part) {
    return to->dtype == TFAN_F32 ? (float *)row_start(to, row) + part.first : buffer;
}

static inline void finish_chunk(const tfan_rows *to, row_index row, chunk part,
                                const float *target) {
    if (to->dtype != TFAN_F32) store_chunk(to, row, part, target);
}

/* Writes sums down the columns to their vector, or adds them to it. It overwrites `sums`. */
static inline void store_sums(const tfan_vector *to, tfan_accumulation accumulation, chunk part,
                              float *sums) {
    void *result = element_at(to->data, to->dtype, part.first);
    if (accumulation.adds) {
        uint16_t rounded[2 * CHUNK];
        float earlier[CHUNK];
        narrow(rounded, accumulation.rounding, sums, part.count);
        widen(sums, rounded, accumulation.rounding, part.count);
        widen(earlier, result, to->dtype, part.count);
        for (int i = 0; i < part.count; i++) sums[i] += earlier[i];
    }
    narrow(result, to->dtype, sums, part.count);
}
