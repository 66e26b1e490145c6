#include "attention_tiles.h"

#include <string.h>

#include "elements.h"
#include "tasks.h"

sequence sequence_of(const tfan_attn_params *p, int number) {
    const attn_span queries = attn_span_of(&p->queries, (int)p->batch, (int)p->seq_q, number);
    const attn_span keys = attn_span_of(&p->keys, (int)p->batch, (int)p->seq_k, number);
    const attn_band band = attn_band_of(attn_window_of(p), queries.length, keys.length);
    const int batch = attn_is_packed(p) ? 0 : number;
    const int shift = attn_shift_of(p->shifts, number, queries.length);
    return (sequence){number, batch, queries, keys, band_shifted(band, shift), shift};
}

typedef struct {
    const tfan_attn_params *p;
    tile_side side;
    int64_t heads, rows;
    tile_fn run;
    const void *job;
} tile_walk;

/* A task takes the tiles that start within TILE consecutive rows of the tensor: one tile in a dense
 * batch, and at most one of each sequence in a packed one. */
static void tile_task(const void *argument, int64_t task, int worker) {
    const tile_walk *walk = argument;
    const tfan_attn_params *p = walk->p;
    const int64_t tasks_per_head = ceil_div(walk->rows, TILE);
    const int head = (int)(task / tasks_per_head % walk->heads);
    const int begin = (int)(task % tasks_per_head * TILE);
    const int end = (int)min_i64(begin + TILE, walk->rows);

    const int32_t *offsets = walk->side == QUERY_TILES ? p->queries.offsets : p->keys.offsets;
    int number = offsets ? attn_sequence_at(offsets, (int)p->batch, begin)
                         : (int)(task / tasks_per_head / walk->heads);
    for (int covered = begin; covered < end; number++) {
        const sequence s = sequence_of(p, number);
        const attn_span side = walk->side == QUERY_TILES ? s.queries : s.keys;
        const int first = (int)round_up(covered - side.start, TILE);
        if (first < side.room && side.start + first < end) {
            row_span rows = real_rows(&s, side, head, first, side.length);
            rows.padding = (int)min_i64(side.room - first, TILE) - rows.count;
            walk->run(walk->job, worker, &s, rows);
        }
        covered = side.start + side.room;
    }
}

void run_tiles(const tfan_attn_params *p, const tfan_device *device, tile_side side, tile_fn run,
               const void *job) {
    const int64_t heads = side == QUERY_TILES ? p->heads : p->kv_heads;
    const int64_t rows = side == QUERY_TILES ? p->seq_q : p->seq_k;
    const tile_walk walk = {p, side, heads, rows, run, job};
    run_tasks(device, attn_tensor_batch(p) * heads * ceil_div(rows, TILE), tile_task, &walk);
}

void clear_tile(float *tile, int64_t dim) {
    memset(tile, 0, sizeof(float) * TILE * tile_width(dim));
}

void scale_row(float *tile, int row, int64_t dim, float factor) {
    float *values = tile + (int64_t)row * tile_width(dim);
    for (int i = 0; i < dim; i++) values[i] *= factor;
}

void load_tile(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
               int64_t dim) {
    if (span.count < TILE || dim < tile_width(dim)) clear_tile(tile, dim);
    for (int row = 0; row < span.count; row++)
        widen(tile + (int64_t)row * tile_width(dim), row_of(t, dtype, span, row), dtype, dim);
}

void load_transposed(float *tile, const tfan_attn_tensor *t, tfan_dtype dtype, row_span span,
                     int64_t dim) {
    clear_tile(tile, dim);
    for (int row = 0; row < span.count; row++) {
        float values[ATTN_MAX_DIM];
        widen(values, row_of(t, dtype, span, row), dtype, dim);
        for (int i = 0; i < dim; i++) tile[i * TILE + row] = values[i];
    }
}

void store_tile(const tfan_attn_tensor *t, tfan_dtype dtype, row_span span, float *tile,
                int64_t dim, float factor) {
    for (int row = 0; row < span.count; row++) {
        scale_row(tile, row, dim, factor);
        narrow(row_of(t, dtype, span, row), dtype, tile + (int64_t)row * tile_width(dim), dim);
    }
    for (int row = span.count; row < span.count + span.padding; row++)
        memset(row_of(t, dtype, span, row), 0, (size_t)dim * dtype_bytes(dtype));
}
