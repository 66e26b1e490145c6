/* Walking tfan_rows on the CPU: a row is read in fp32 chunks that fit the stack. */
#pragma once

#include "elements.h"
#include "rows.h"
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

static inline void load_vector_chunk(float *to, const tfan_vector *from, chunk part) {
    widen(to, element_at(from->data, from->dtype, part.first), from->dtype, part.count);
}

static inline void store_chunk(const tfan_rows *to, row_index row, chunk part, const float *from) {
    narrow(element_at(row_start(to, row), to->dtype, part.first), to->dtype, from, part.count);
}
