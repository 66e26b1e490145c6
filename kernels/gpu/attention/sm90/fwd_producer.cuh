/* The forward's producer thread: it picks query tiles, and streams Q, K and V into the rings. */
#pragma once

#include "fwd_shared.cuh"
#include "marks.cuh"

/* Returns the tile's line of marks. Queries that see no key take one step over the zeros past the
 * last key, so that every tile has a step. */
template <FWD_TEMPLATE>
DEVICE_FN const mark_word *describe_work(const attn_fwd_args *a, const FWD_SHARED *s,
                                         fwd_work *work) {
    constexpr int QUERY_TILE = FWD_SHARED::QUERY_TILE, KEY_TILE = FWD_SHARED::KEY_TILE;
    const schedule_cursor *cursor = &s->cursor;
    const unsigned splits = a->partials.splits;
    const int tile = cursor->tiles - 1 - cursor->rank, query = tile * QUERY_TILE;
    const attn_band band = attn_band_of(a->batch.window, cursor->sequence.queries.length,
                                        cursor->sequence.keys.length);
    work->sequence = cursor->sequence.index;
    work->batch = tensor_batch(&a->batch, work->sequence);
    work->head = (int)(cursor->head / splits) * a->partials.fold;
    work->split = (int)(cursor->head % splits);
    work->query = query;
    work->queries = cursor->sequence.queries;
    work->band = band;

    const int begin = band_key_begin(band, query);
    const int end = band_key_end(band, min(query + QUERY_TILE, band.seq_q) - 1);
    int first = begin / KEY_TILE,
        last = query < band.seq_q && begin < end ? (end - 1) / KEY_TILE : -1;
    if (splits > 1 && last >= 0) {
        const int share = (int)((last - first + splits) / splits);
        first += work->split * share;
        last = min(last, first + share - 1);
    }
    const mark_word *marks =
        KIND == KIND_GENERAL ? mark_line(&a->marks, work->sequence, work->head, tile) : NULL;
    last = last_shown_tile(marks, first, last);
    if (last < 0) first = last = tiles_in_room(band.seq_k, KEY_TILE), marks = NULL;
    work->first_key_tile = first;
    work->last_key_tile = last;
    return marks;
}

template <int ROWS, int DIM>
DEVICE_FN void produce_tile(trimmer *t, uint8_t *tile, const tile_map *map, tile_source source,
                            mbarrier *full, uint64_t policy) {
    load_tile<ROWS, DIM>(tile, map, source.at, expect_tile<ROWS, DIM>(t, tile, source.rows, full),
                         policy);
}

/* FP8 tiles come trimmed. */
template <variant_kind KIND> DEVICE_FN bool trims(const attn_fwd_args *a) {
    return KIND != KIND_FP8 && is_ragged(&a->batch);
}

/* The number of the tile from `position` on in a sequence. */
DEVICE_FN int fp8_tile_at(const fp8_tiles *tiles, const batch_side *side, const fwd_work *work,
                          attn_span span, int position, int head) {
    if (position >= span.length) return tiles->zeros;
    return fp8_tile_number(tiles, work->batch, head, position) +
           first_scratch_tile(side, FP8_TILE_ROWS, work->sequence, span.start);
}

/* `scales` is optional. */
template <int DIM>
DEVICE_FN void produce_fp8_tile(uint8_t *tile, fp8_scales *scales, const fp8_tiles *from,
                                int number, mbarrier *full) {
    constexpr int BYTES = FP8_TILE_ROWS * DIM;
    mbarrier_arrive_expecting(full, BYTES + (scales ? sizeof *scales : 0));
    load_bytes(tile, from->bytes + (int64_t)number * BYTES, BYTES, full);
    if (scales) load_bytes(scales, from->scales + number, sizeof *scales, full);
}

DEVICE_FN tile_source query_source(const attn_fwd_args *a, const fwd_work *work) {
    return source_of(work->queries, a->batch.queries.rows, work->query, work->head, work->batch);
}

/* An FP8 tile has its number in place of a row. */
template <FWD_TEMPLATE>
DEVICE_FN tile_source key_source(const attn_fwd_args *a, const FWD_SHARED *s, const fwd_work *work,
                                 int key, int head) {
    const attn_span keys = s->cursor.sequence.keys;
    if (KIND == KIND_FP8)
        return {{fp8_tile_at(&a->fp8[FP8_K], &a->batch.keys, work, keys, key, head), 0, 0}, 0};
    return source_of(keys, a->batch.keys.rows, key, head, work->batch);
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_queries(const attn_fwd_args *a, FWD_SHARED *s, ring_position at) {
    const fwd_work *work = &s->work[at.slot];
    mbarrier *full = &s->q_ring.full[at.slot];
    if constexpr (KIND == KIND_FP8)
        produce_fp8_tile<DIM>(q_buffer(s, at), &s->q_scales[at.slot], &a->fp8[FP8_Q],
                              fp8_tile_at(&a->fp8[FP8_Q], &a->batch.queries, work, work->queries,
                                          work->query, work->head),
                              full);
    else
        produce_tile<FWD_SHARED::QUERY_TILE, DIM>(&s->trim, q_buffer(s, at), &a->q,
                                                  query_source(a, work), full, EVICT_FIRST);
}

template <int DIM> DEVICE_FN void prefetch_queries(const attn_fwd_args *a, const fwd_work *work) {
    const tile_origin at = query_source(a, work).at;
#pragma unroll
    for (int column = 0; column < DIM; column += PANEL)
        prefetch_box(&a->q, column, at.row, at.head, at.batch);
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_keys(const attn_fwd_args *a, FWD_SHARED *s, ring_position at,
                            tile_source keys) {
    mbarrier *full = &s->k_ring.full[at.slot];
    if constexpr (KIND == KIND_FP8)
        produce_fp8_tile<DIM>(s->k[at.slot], &s->k_scales[at.slot], &a->fp8[FP8_K], keys.at.row,
                              full);
    else
        produce_tile<FWD_SHARED::KEY_TILE, DIM>(&s->trim, s->k[at.slot], &a->k, keys, full,
                                                EVICT_NORMAL);
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_values(const attn_fwd_args *a, FWD_SHARED *s, ring_position at,
                              tile_source values) {
    mbarrier *full = &s->v_ring.full[at.slot];
    ring_wait_empty(&s->v_ring, at);
    if constexpr (KIND == KIND_FP8)
        produce_fp8_tile<DIM>(s->v[at.slot], NULL, &a->fp8[FP8_V], values.at.row, full);
    else
        produce_tile<FWD_SHARED::KEY_TILE, VALUE_DIM(DIM)>(&s->trim, s->v[at.slot], &a->v, values,
                                                           full, EVICT_NORMAL);
}

template <FWD_TEMPLATE> DEVICE_FN void produce(const attn_fwd_args *a, FWD_SHARED *s) {
    constexpr int KEY_TILE = FWD_SHARED::KEY_TILE;
    constexpr bool LONE_Q = FWD_SHARED::Q_BUFFERS == 1;
    ring_position q_at = {}, k_at = {};
    tile_source values = {{-1, 0, 0}, 0}; /* V follows K by one step, as the consumers need it */
    schedule_begin(&s->cursor);
    while (schedule_advance<FWD_SHARED::QUERY_TILE, false, KIND == KIND_GENERAL>(
        &a->schedule, &a->batch, &s->cursor)) {
        fwd_work *work = &s->work[q_at.slot];
        if (!LONE_Q) ring_wait_empty(&s->q_ring, q_at);
        const mark_word *marks = describe_work(a, s, work);
        if (!LONE_Q)
            produce_queries(a, s, q_at);
        else if (KIND != KIND_FP8)
            prefetch_queries<DIM>(a, work);

        const int kv_head = (int)((unsigned)work->head / a->group);
#pragma unroll 1
        for (int tile = work->last_key_tile, next; tile >= 0; tile = next) {
            const tile_source keys = key_source(a, s, work, tile * KEY_TILE, kv_head);
            next = last_shown_tile(marks, work->first_key_tile, tile - 1);
            const fwd_step step = {next, tile_is_holed(marks, tile)};
            ring_wait_empty(&s->k_ring, k_at);
            if (KIND == KIND_GENERAL) s->step[k_at.slot] = step;
            produce_keys(a, s, k_at, keys);
            if (values.at.row >= 0) produce_values(a, s, ring_previous(&s->k_ring, k_at), values);
            values = keys;
            k_at = ring_next(&s->k_ring, k_at);
            if (LONE_Q && tile == work->last_key_tile) {
                ring_wait_released(&s->q_ring, ring_previous(&s->q_ring, q_at));
                produce_queries(a, s, q_at);
            }
        }
        q_at = ring_next(&s->q_ring, q_at);
    }

    if (values.at.row >= 0) produce_values(a, s, ring_previous(&s->k_ring, k_at), values);
    ring_wait_empty(&s->q_ring, q_at);
    s->work[q_at.slot].last_key_tile = -1;
    mbarrier_arrive(&s->q_ring.full[q_at.slot]);
    if (trims<KIND>(a)) dismiss_trimmer(&s->trim);
}
