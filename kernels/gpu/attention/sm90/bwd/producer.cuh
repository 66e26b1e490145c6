/* The backward's producer thread: it picks key tiles, and streams past each the Q and dO tiles of
 * every query head that uses it. */
#pragma once

#include "dq_warp.cuh"
#include "gpu/attention/marks.cuh"
#include "gpu/attention/sm90/dropout.cuh"
#include "gpu/ptx/cluster.cuh"

/* Fills in `work` and the route, for the `repeat`th key tile of the cursor's unit. */
template <BWD_TEMPLATE>
DEVICE_FN void describe_work(const attn_bwd_args *a, BWD_SHARED *s, unsigned repeat,
                             bwd_work *work) {
    constexpr int KEY_TILE = BWD_SHARED::ALL_KEYS, QUERY_TILE = BWD_QUERY_TILE(DIM);
    schedule_cursor *cursor = &s->cursor;
    unsigned head = cursor->head; /* among the sequence's key heads times splits */
    if (KIND == KIND_GENERAL) {
        head += repeat % a->division.serial_heads;
        if (a->division.serial_sequences > 1)
            cursor->sequence = sequence_of(&a->batch, (int)(repeat / a->division.serial_heads));
    }
    work->sequence = cursor->sequence.index;
    work->batch = tensor_batch(&a->batch, work->sequence);
    work->kv_head = (int)(head / a->division.splits);
    work->split = (int)(head % a->division.splits);
    const int key = cursor->rank * KEY_TILE;
    work->key = key + (KIND == KIND_CLUSTER ? own_rank() * BWD_KEY_TILE(DIM) : 0);
    work->keys = cursor->sequence.keys;
    work->band = band_of(&a->batch, &cursor->sequence);

    const auto [first, last_in_band] = query_tiles_in_band(work->band, key, KEY_TILE, QUERY_TILE);
    const mark_word *marks =
        KIND == KIND_GENERAL ? mark_line(&a->marks, work->sequence, (int)head, cursor->rank) : NULL;
    const int last = last_shown_tile(marks, first, last_in_band);
    /* Long key tiles go down from the last query and short ones up from their first. Blocks that do
     * one and then the other thus all reach the same queries at the same time, in L2. */
    const bool upwards =
        a->schedule.order == ORDER_PAIRED && !marks && 2 * cursor->rank >= cursor->tiles;
    work->steps = count_shown_tiles(marks, first, last) * a->division.heads_per_split;
    work->first_step = {(upwards ? first : last) * QUERY_TILE,
                        (int)head * a->division.heads_per_split};
    s->route = {marks,
                first,
                work->first_step.head,
                first_scratch_tile(&a->batch.queries, QUERY_TILE, work->sequence,
                                   cursor->sequence.queries.start),
                BWD_SHARED::FP8_PRODUCTS
                    ? first_scratch_tile(&a->batch.queries, FP8_TILE_ROWS, work->sequence,
                                         cursor->sequence.queries.start)
                    : 0,
                upwards ? 1 : -1};
}

/* A query tile goes through all its heads before the next. */
template <BWD_TEMPLATE>
DEVICE_FN query_place place_after(const attn_bwd_args *a, const BWD_SHARED *s, query_place place) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM);
    const bwd_route *route = &s->route;
    if (place.head + 1 < route->first_head + a->division.heads_per_split)
        return {place.query, place.head + 1};
    int tile = place.query / QUERY_TILE + route->tile_step;
    if (KIND == KIND_GENERAL && route->marks)
        tile = last_shown_tile(route->marks, route->first_tile, tile);
    return {tile * QUERY_TILE, route->first_head};
}

/* The key tiles that add to the same sum before this one are those of lower units that have a step
 * for the query tile: the lower ranks, or for a unit's second tile the higher. */
template <BWD_TEMPLATE>
DEVICE_FN dq_target ordered_target(const attn_bwd_args *a, const BWD_SHARED *s,
                                   const bwd_work *work, int query, int tile) {
    constexpr int KEY_TILE = BWD_KEY_TILE(DIM), QUERY_TILE = BWD_QUERY_TILE(DIM);
    const mark_word *marks =
        KIND == KIND_GENERAL
            ? mark_line(&a->marks_by_query, work->sequence,
                        work->kv_head * a->division.splits + work->split, query / QUERY_TILE)
            : NULL;
    const bool is_second = s->cursor.is_second;
    const int first = is_second ? s->cursor.rank + 1 : band_key_begin(work->band, query) / KEY_TILE;
    const int end =
        is_second
            ? tiles_in_room(band_key_end(work->band, min(query + QUERY_TILE, work->band.seq_q) - 1),
                            KEY_TILE)
            : s->cursor.rank;
    return {is_second ? a->second_set + tile : tile, count_shown_tiles(marks, first, end - 1)};
}

template <BWD_TEMPLATE>
DEVICE_FN tile_source query_source(const attn_bwd_args *a, const BWD_SHARED *s,
                                   const bwd_work *work, query_place place) {
    return source_of(s->cursor.sequence.queries, a->batch.queries.rows, place.query, place.head,
                     work->batch);
}

/* A step takes half of an FP8 tile. */
template <BWD_TEMPLATE>
DEVICE_FN void load_fp8_queries(const attn_bwd_args *a, BWD_SHARED *s, int stage,
                                const bwd_work *work, query_place place, mbarrier *full) {
    constexpr int BYTES = BWD_SHARED::FP8_Q_BYTES;
    const int tile = fp8_tile_number(&a->fp8[OPERAND_Q], work->batch, place.head, place.query) +
                     s->route.first_fp8_tile;
    const int64_t offset = (int64_t)(2 * tile + place.query / BWD_QUERY_TILE(DIM) % 2) * BYTES;
    tma_load_1d(fp8_buffer(s, OPERAND_Q, stage), a->fp8[OPERAND_Q].bytes + offset, BYTES, full);
    tma_load_1d(fp8_buffer(s, OPERAND_DOUT, stage), a->fp8[OPERAND_DOUT].bytes + offset, BYTES,
                full);
    tma_load_1d(&s->query_scales[stage], a->fp8[OPERAND_Q].scales + tile, sizeof(fp8_scales), full);
}

template <BWD_TEMPLATE>
DEVICE_FN void load_fp8_keys(const attn_bwd_args *a, BWD_SHARED *s, const bwd_work *work,
                             mbarrier *full) {
    constexpr int BYTES = FP8_TILE_ROWS * DIM;
    const int64_t tile =
        fp8_tile_number(&a->fp8[OPERAND_K], work->batch, work->kv_head, work->key) +
        first_scratch_tile(&a->batch.keys, FP8_TILE_ROWS, work->sequence, work->keys.start);
    tma_load_1d(fp8_buffer(s, OPERAND_K), a->fp8[OPERAND_K].bytes + tile * BYTES, BYTES, full);
    tma_load_1d(fp8_buffer(s, OPERAND_V), a->fp8[OPERAND_V].bytes + tile * BYTES, BYTES, full);
    tma_load_1d(&s->key_scales, a->fp8[OPERAND_K].scales + tile, sizeof(fp8_scales), full);
}

/* Returns the place of the next step, if `steps_after` is not 0. */
template <BWD_TEMPLATE>
DEVICE_FN query_place produce_queries(const attn_bwd_args *a, BWD_SHARED *s, pipeline_state at,
                                      const bwd_work *work, query_place place, int steps_after) {
    constexpr int QUERY_TILE = BWD_QUERY_TILE(DIM), DIM_V = VALUE_DIM(DIM);
    constexpr bool LONE_DOUT = BWD_SHARED::LONE_DOUT;
    const query_place next = steps_after > 0 ? place_after(a, s, place) : query_place{-1, 0};
    const int heads = a->division.kv_heads * a->division.splits * a->division.heads_per_split;
    const int tile = (work->batch * heads + place.head) * a->query_tiles +
                     s->route.first_scratch_tile + place.query / QUERY_TILE;
    bwd_step *step = &s->step[at.stage];
    pipeline_wait_empty(&s->query_pipeline, at);
    step->place = place;
    s->dq_targets[at.phase][at.stage] =
        a->dq_semaphores ? ordered_target(a, s, work, place.query, tile) : dq_target{tile, 0};
    if (KIND == KIND_PLAIN && DQ_ROUNDS(DIM) == 1)
        s->summed_heads[at.phase][at.stage] =
            has_dq_warp(a, s) && steps_after == 0 ? head_of(a, work) : -1;
    step->next = next;
    if (KIND == KIND_GENERAL) {
        step->reads_mask = tile_is_holed(s->route.marks, place.query / QUERY_TILE);
        if (a->options.seeds) step->seed = seed_of(&a->options, work->sequence, place.head);
    }
    const tile_source source = query_source(a, s, work, place);
    mbarrier *full = expect_tile<QUERY_TILE, DIM + (LONE_DOUT ? 0 : DIM_V)>(
        &s->trim, q_buffer(s, at.stage), source.rows, &s->query_pipeline.full[at.stage],
        sizeof s->stats[0] +
            (BWD_SHARED::FP8_PRODUCTS ? 2 * BWD_SHARED::FP8_Q_BYTES + sizeof(fp8_scales) : 0));
    if constexpr (BWD_SHARED::FP8_PRODUCTS) load_fp8_queries(a, s, at.stage, work, place, full);
    load_tile<QUERY_TILE, DIM>(q_buffer(s, at.stage), &a->q, source.at, full, EVICT_NORMAL);
    tma_load_1d(s->stats[at.stage], a->stats + (int64_t)tile * 2 * QUERY_TILE, sizeof s->stats[0],
                full);
    if (LONE_DOUT) {
        pipeline_wait_empty(&s->dout_pipeline, dout_position(at));
        full = expect_tile<QUERY_TILE, DIM_V>(&s->trim, dout_buffer(s, 0), source.rows,
                                              &s->dout_pipeline.full[0]);
    }
    load_tile<QUERY_TILE, DIM_V>(dout_buffer(s, at.stage), &a->dout, source.at, full, EVICT_NORMAL);
    return step->next;
}

DEVICE_FN tile_source key_source(const attn_bwd_args *a, const bwd_work *work) {
    return source_of(work->keys, a->batch.keys.rows, work->key, work->kv_head, work->batch);
}

/* There is room for one tile of keys, so the consumers wait while the next loads. */
template <BWD_TEMPLATE> DEVICE_FN void prefetch_keys(const attn_bwd_args *a, const bwd_work *work) {
    const tile_origin at = key_source(a, work).at;
    prefetch_tile<DIM>(&a->k, at);
    if (!BWD_SHARED::FP8_PRODUCTS) prefetch_tile<VALUE_DIM(DIM)>(&a->v, at);
}

/* No addition starts before the keys have come. The adders never hear of a tile without steps. */
template <BWD_TEMPLATE>
DEVICE_FN void wait_for_zeros(const attn_bwd_args *a, const bwd_work *work) {
    const dq_warp_args *w = &a->dq_warp;
    const int head = head_of(a, work);
    if (head * w->head_tiles >= w->first_zeroed) semaphore_wait(&w->zeroed[head], w->head_tiles);
    if (DQ_ROUNDS(DIM) == 1 && work->steps <= 0)
        for (int i = 0; i < REPORTS_PER_KEY_TILE<DIM, KIND>; i++) semaphore_post(&w->summed[head]);
}

template <BWD_TEMPLATE> DEVICE_FN void announce_no_keys(BWD_SHARED *s) {
    for (int i = 0; i < BWD_SHARED::BLOCKS; i++) mbarrier_arrive(&s->key_pipeline.full[0]);
}

/* The columns of the peer's K that this block's half of dQ needs. */
template <BWD_TEMPLATE>
DEVICE_FN void load_peer_k(const attn_bwd_args *a, BWD_SHARED *s, const bwd_work *work) {
    constexpr int ROWS = BWD_KEY_TILE(DIM);
    const tile_source source =
        source_of(work->keys, a->batch.keys.rows, work->key ^ ROWS, work->kv_head, work->batch);
    mbarrier *full = expect_tile<ROWS, DIM / 2>(&s->trim, peer_k_buffer(s), source.rows,
                                                &s->key_pipeline.full[0]);
    load_tile<ROWS, DIM / 2>(peer_k_buffer(s), &a->k, source.at, full, EVICT_FIRST,
                             own_rank() * DIM / 2);
}

template <BWD_TEMPLATE>
DEVICE_FN void produce_keys(const attn_bwd_args *a, BWD_SHARED *s, unsigned number) {
    constexpr int KEY_TILE = BWD_KEY_TILE(DIM), DIM_V = VALUE_DIM(DIM);
    const bwd_work *work = &s->work[number % 4];
    constexpr bool FP8 = BWD_SHARED::FP8_PRODUCTS;
    if (work->steps > 0) prefetch_keys<DIM, KIND>(a, work);
    if (has_dq_warp(a, s)) wait_for_zeros<DIM, KIND>(a, work);
    pipeline_wait_empty(&s->key_pipeline, {0, number % 2});
    if (work->steps <= 0) return announce_no_keys(s);
    const tile_source source = key_source(a, work);
    mbarrier *full = expect_tile<KEY_TILE, DIM + (FP8 ? 0 : DIM_V)>(
        &s->trim, s->k_and_v, source.rows, &s->key_pipeline.full[0],
        FP8 ? 2 * KEY_TILE * DIM + sizeof(fp8_scales) : 0);
    load_tile<KEY_TILE, DIM>(s->k_and_v, &a->k, source.at, full, EVICT_FIRST);
    if constexpr (FP8)
        load_fp8_keys(a, s, work, full);
    else
        load_tile<KEY_TILE, DIM_V>(v_buffer(s), &a->v, source.at, full, EVICT_FIRST);
    if constexpr (KIND == KIND_CLUSTER) load_peer_k(a, s, work);
}

DEVICE_FN int take_unit_for_cluster(const tile_schedule *schedule, unit_mailbox *box) {
    const pipeline_state at = {0, box->phase};
    box->phase ^= 1;
    if (own_rank() == 0) {
        const int unit = atomicAdd(schedule->units_taken, 1);
        pipeline_wait_empty(&box->sent, at);
        box->unit[0] = unit;
        fence_proxy_async();
        tma_copy_cluster(1, box->unit, box->unit, sizeof box->unit, &box->sent.full[0]);
        return unit;
    }
    mbarrier_arrive_expect_tx(&box->sent.full[0], sizeof box->unit);
    pipeline_wait_full(&box->sent, at);
    const int unit = box->unit[0];
    if (unit < schedule->units) mbarrier_arrive_cluster(0, &box->sent.empty[0]);
    return unit;
}

template <BWD_TEMPLATE> DEVICE_FN void produce(const attn_bwd_args *a, BWD_SHARED *s) {
    pipeline_state query_at = {};
    s->tile_number = 0;
    schedule_begin(&s->cursor);
    const auto take = [s](const tile_schedule *schedule, int last_unit) {
        return KIND == KIND_CLUSTER ? take_unit_for_cluster(schedule, &s->mailbox)
                                    : take_unit(schedule, last_unit);
    };
    while (schedule_advance<BWD_SHARED::ALL_KEYS, true, KIND == KIND_GENERAL>(
        &a->schedule, &a->batch, &s->cursor, take)) {
        const int repeats =
            KIND == KIND_GENERAL ? a->division.serial_sequences * a->division.serial_heads : 1;
#pragma unroll 1
        for (int repeat = 0; repeat < repeats; repeat++, s->tile_number++) {
            bwd_work *work = &s->work[s->tile_number % 4];
            describe_work(a, s, repeat, work);
            query_place place = work->first_step;
            int steps = work->steps;
#pragma unroll 1
            do {
                if (steps > 0) {
                    place = produce_queries(a, s, query_at, work, place, steps - 1);
                    query_at = pipeline_next(&s->query_pipeline, query_at);
                }
                /* The first queries can load while the consumers still use the old keys. */
                if (steps == work->steps) produce_keys(a, s, s->tile_number);
            } while (--steps > 0);
        }
    }
    s->work[s->tile_number % 4].steps = -1;
    s->dq_warp.is_ending = true;
    pipeline_wait_empty(&s->key_pipeline, {0, s->tile_number % 2});
    for (int adder = 0; adder < 2; adder++, query_at = pipeline_next(&s->query_pipeline, query_at))
        s->dq_targets[query_at.phase][query_at.stage].tile = -1;
    announce_no_keys(s);
    if (is_ragged(&a->batch)) dismiss_trimmer(&s->trim);
}
