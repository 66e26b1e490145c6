#include "tiles.h"

#include "cpu/common/tasks.h"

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
    int height;
    span_fn run;
    const void *job;
} span_walk;

/* A task takes the spans that start within `height` consecutive rows of the tensor: one span in a
 * dense batch, and at most one of each sequence in a packed one. Under a causal mask the last
 * queries take longest, so they go first. */
static void span_task(const void *argument, int64_t task, int worker) {
    const span_walk *walk = argument;
    const tfan_attn_params *p = walk->p;
    const int64_t tasks_per_head = ceil_div(walk->rows, walk->height);
    const int head = (int)(task / tasks_per_head % walk->heads);
    const int64_t turn = task % tasks_per_head;
    const int begin =
        (int)(walk->side == QUERY_TILES ? tasks_per_head - 1 - turn : turn) * walk->height;
    const int end = (int)min_i64(begin + walk->height, walk->rows);

    const int32_t *offsets = walk->side == QUERY_TILES ? p->queries.offsets : p->keys.offsets;
    int number = offsets ? attn_sequence_at(offsets, (int)p->batch, begin)
                         : (int)(task / tasks_per_head / walk->heads);
    for (int covered = begin; covered < end; number++) {
        const sequence s = sequence_of(p, number);
        const attn_span side = walk->side == QUERY_TILES ? s.queries : s.keys;
        const int first = (int)round_up(covered - side.start, walk->height);
        if (first < side.room && side.start + first < end)
            walk->run(walk->job, worker, &s,
                      part_of(all_rows(&s, side, head), first, walk->height));
        covered = side.start + side.room;
    }
}

void run_spans(const tfan_attn_params *p, const tfan_device *device, tile_side side, span_fn run,
               const void *job) {
    const int64_t heads = side == QUERY_TILES ? p->heads : p->kv_heads;
    const int64_t rows = side == QUERY_TILES ? p->seq_q : p->seq_k;
    const int64_t all_heads = attn_tensor_batch(p) * heads, enough = 4 * worker_count(device);
    int height = SPAN_TILES * TILE;
    while (height > TILE && all_heads * ceil_div(rows, height) < enough) height /= 2;
    const span_walk walk = {p, side, heads, rows, height, run, job};
    run_tasks(device, all_heads * ceil_div(rows, height), span_task, &walk);
}
