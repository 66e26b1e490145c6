#include "operands.h"

#include <string.h>

enum { OWN_TILES = 4, OWN_ROOMS = 3, LINE_BYTES = LINE * sizeof(float) };

/* A head's rows are often a page or more apart, where the CPU does not prefetch by itself. */
enum { ROWS_AHEAD = 6 };

/* Enough for a tile of rows, or for its transpose. */
static int64_t operand_words(int64_t dim) { return row_pitch(dim) * PITCH; }

static int padded(int64_t count) { return (int)round_up(count, TILE_STEP); }

size_t worker_bytes(const tfan_attn_params *p, int tiles, int rooms) {
    const int64_t room_words = operand_words(p->dim) + operand_words(p->dim_v);
    return sizeof(float) *
           (LINE + (OWN_TILES + tiles) * TILE * PITCH + (OWN_ROOMS + rooms) * room_words);
}

static float *claim(tile_worker *w, int64_t words) {
    w->unclaimed += words;
    return w->unclaimed - words;
}

float *claim_tile(tile_worker *w) { return claim(w, TILE * PITCH); }

tile_room claim_room(tile_worker *w) {
    float *qk = claim(w, operand_words(w->p->dim));
    return (tile_room){qk, claim(w, operand_words(w->p->dim_v))};
}

tile_worker start_worker(const worker_pool *pool, int number) {
    char *memory = pool->memory + number * pool->worker_bytes;
    tile_worker w = {.p = pool->p,
                     .vectors = pool->path.vectors,
                     .pairs = pool->p->dtype == TFAN_BF16 ? pool->path.pairs : NULL,
                     .unclaimed = (float *)(memory + -(uintptr_t)memory % LINE_BYTES)};
    w.product = w.pairs ? w.pairs->product : w.vectors->product;
    w.scores = claim_tile(&w);
    w.cap_slopes = claim_tile(&w);
    w.rounded = claim_tile(&w);
    w.kept = (uint32_t *)claim_tile(&w);
    w.rows = claim_room(&w);
    w.paired = claim_room(&w).qk;
    w.by_depth = claim_room(&w).qk;
    if (w.pairs && w.pairs->claim_unit) w.pairs->claim_unit();
    return w;
}

void finish_worker(const tile_worker *w) {
    if (w->pairs && w->pairs->release_unit) w->pairs->release_unit();
}

left_operand load_rows(const tile_worker *w, float *tile, const tfan_attn_tensor *t, row_span span,
                       int64_t dim) {
    const tfan_dtype dtype = w->p->dtype;
    const int64_t pitch = row_pitch(dim), row_bytes = t->seq_stride * dtype_bytes(dtype);
    const char *from = row_of(t, dtype, span, 0);
    if (span.count % TILE_STEP != 0 || dim % TILE_STEP != 0)
        memset(tile, 0, sizeof(float) * padded(span.count) * pitch);
    for (int row = 0; row < span.count; row++) {
        if (row + ROWS_AHEAD < span.count)
            for (int64_t byte = 0; byte < dim * dtype_bytes(dtype); byte += LINE_BYTES)
                __builtin_prefetch(from + (row + ROWS_AHEAD) * row_bytes + byte);
        if (w->pairs)
            memcpy(tile + row * pitch, from + row * row_bytes, dim * sizeof(uint16_t));
        else
            w->vectors->widen(tile + row * pitch, from + row * row_bytes, dtype, dim);
    }
    return (left_operand){tile, pitch, 1};
}

void transpose_rows(const tile_worker *w, float *to, const float *rows, int count, int64_t dim) {
    if (w->pairs)
        w->vectors->transpose(to, PITCH, rows, row_pitch(dim), padded(count), padded(dim) / 2);
    else
        w->vectors->transpose(to, PITCH, rows, row_pitch(dim), count, (int)dim);
}

void copy_as_right(const tile_worker *w, float *to, const float *rows, int count, int64_t dim) {
    if (w->pairs)
        w->pairs->pair_rows(to, rows, row_pitch(dim), padded(count), padded(dim));
    else
        memcpy(to, rows, sizeof(float) * count * row_pitch(dim));
}

left_operand transposed_left(const tile_worker *w, const float *rows, int count, int64_t dim) {
    if (!w->pairs) return (left_operand){rows, 1, row_pitch(dim)};
    copy_as_right(w, w->paired, rows, count, dim);
    if (!w->pairs->claim_unit) return (left_operand){w->paired, 1, row_pitch(dim)};
    w->vectors->transpose(w->by_depth, PITCH, w->paired, row_pitch(dim), padded(count) / 2,
                          padded(dim));
    return (left_operand){w->by_depth, PITCH, 1};
}

left_operand weights_as_left(const tile_worker *w, const float *weights, const score_tile *shape) {
    if (!w->pairs) return (left_operand){weights, PITCH, 1};
    w->pairs->round_across(w->rounded, weights, PITCH, shape->keys, shape->queries);
    return (left_operand){w->rounded, PITCH, 1};
}

const float *weights_as_right(const tile_worker *w, const float *weights, const score_tile *shape) {
    if (!w->pairs) return weights;
    w->pairs->round_down(w->rounded, weights, PITCH, shape->keys, shape->queries);
    return w->rounded;
}

void store_rows(const tile_worker *w, const tfan_attn_tensor *t, row_span span, float *sums,
                int64_t dim, float factor) {
    const tfan_dtype dtype = w->p->dtype;
    for (int row = 0; row < span.count; row++, sums += row_pitch(dim)) {
        if (factor != 1)
            for (int i = 0; i < dim; i++) sums[i] *= factor;
        w->vectors->narrow(row_of(t, dtype, span, row), dtype, sums, dim);
    }
    for (int row = span.count; row < span.count + span.padding; row++)
        memset(row_of(t, dtype, span, row), 0, (size_t)dim * dtype_bytes(dtype));
}

void clear_transposed(float *sums, int64_t dim) {
    memset(sums, 0, sizeof(float) * padded(dim) * PITCH);
}

void store_transposed(const tile_worker *w, const tfan_attn_tensor *t, row_span span,
                      const float *sums, int64_t dim, float factor) {
    w->vectors->transpose(w->paired, row_pitch(dim), sums, PITCH, (int)dim, span.count);
    store_rows(w, t, span, w->paired, dim, factor);
}
