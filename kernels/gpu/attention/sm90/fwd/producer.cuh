/* The forward's producer thread: it picks query tiles, and streams Q, K and V into their pipelines
 * by TMA. */
#pragma once

#include "gpu/attention/marks.cuh"
#include "shared.cuh"

DEVICE_FN void describe_results(const attn_fwd_args *a, fwd_work *work) {
    const int row = work->queries.start + work->query;
    work->out_offset = attn_offset(&a->out, work->batch, row, work->head);
    work->lse_offset = ((int64_t)work->batch * a->heads + work->head) * a->batch.queries.rows + row;
    work->sink = a->sink ? __fmul_rn(a->sink[work->head], LOG2_E) : -INFINITY;
}

/* Returns the tile's line of marks. Queries that see no key take one step over the zeros past the
 * last key, so that every tile has a step. */
template <FWD_TEMPLATE>
DEVICE_FN const mark_word *describe_work(const attn_fwd_args *a, const FWD_SHARED *s,
                                         fwd_work *work) {
    constexpr int QUERY_TILE = FWD_SHARED::QUERY_TILE, KEY_TILE = FWD_SHARED::KEY_TILE;
    const schedule_cursor *cursor = &s->cursor;
    const unsigned splits = FWD_SHARED::HAS_PARTIALS ? a->partials.splits : 1;
    const int tile = cursor->tiles - 1 - cursor->rank, query = tile * QUERY_TILE;
    const attn_band band = band_of(&a->batch, &cursor->sequence);
    work->sequence = cursor->sequence.index;
    work->batch = tensor_batch(&a->batch, work->sequence);
    work->head = (int)(cursor->head / splits) * (KIND == KIND_GENERAL ? a->partials.fold : 1);
    work->split = (int)(cursor->head % splits);
    work->query = query;
    work->queries = cursor->sequence.queries;
    work->band = band;

    auto [first, last] = key_tiles_in_band(band, query, QUERY_TILE, KEY_TILE);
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
    compiler_fence();
    describe_results(a, work);
    return marks;
}

template <int ROWS, int DIM>
DEVICE_FN void produce_tile(trimmer *t, uint8_t *tile, const tensor_map *map, tile_source source,
                            mbarrier *full, uint64_t policy) {
    load_tile<ROWS, DIM>(tile, map, source.at, expect_tile<ROWS, DIM>(t, tile, source.rows, full),
                         policy);
}

/* FP8 tiles come trimmed. */
template <variant_kind KIND> DEVICE_FN bool trims(const attn_fwd_args *a) {
    return KIND != KIND_FP8 && is_ragged(&a->batch);
}

/* A sequence's rows of one head. In FP8, `span` starts at the number of its first tile instead. */
typedef struct {
    attn_span span;
    int head, batch;
} head_rows;

template <variant_kind KIND>
DEVICE_FN head_rows rows_of_head(const attn_fwd_args *a, int operand, const fwd_work *work,
                                 attn_span span, int head) {
    if (KIND == KIND_FP8)
        span.start = fp8_tile_number(&a->fp8[operand], work->batch, head, 0) +
                     first_scratch_tile(operand == OPERAND_Q ? &a->batch.queries : &a->batch.keys,
                                        FP8_TILE_ROWS, work->sequence, span.start);
    return {span, head, work->batch};
}

/* The tile from `position` on. An FP8 one has its number in place of a row. */
template <variant_kind KIND>
DEVICE_FN tile_source source_in(const attn_fwd_args *a, int operand, head_rows rows, int position) {
    if (KIND == KIND_FP8)
        return {{position < rows.span.length ? rows.span.start + position / FP8_TILE_ROWS
                                             : a->fp8[operand].zeros,
                 0, 0},
                0};
    return source_of(rows.span, operand == OPERAND_Q ? a->batch.queries.rows : a->batch.keys.rows,
                     position, rows.head, rows.batch);
}

/* `scales` is optional. */
template <int DIM>
DEVICE_FN void load_fp8_tile(uint8_t *tile, fp8_scales *scales, const fp8_tiles *from,
                             tile_source source, mbarrier *full) {
    constexpr int BYTES = FP8_TILE_ROWS * DIM;
    tma_load_1d(tile, from->bytes + (int64_t)source.at.row * BYTES, BYTES, full);
    if (scales) tma_load_1d(scales, from->scales + source.at.row, sizeof *scales, full);
}

template <variant_kind KIND>
DEVICE_FN tile_source query_source(const attn_fwd_args *a, const fwd_work *work, int query) {
    return source_in<KIND>(
        a, OPERAND_Q, rows_of_head<KIND>(a, OPERAND_Q, work, work->queries, work->head), query);
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_queries(const attn_fwd_args *a, FWD_SHARED *s, pipeline_state at) {
    const fwd_work *work = &s->work[at.stage];
    mbarrier *full = &s->q_pipeline.full[at.stage];
    if constexpr (KIND == KIND_FP8) {
        mbarrier_arrive_expect_tx(full, sizeof s->q[0] + sizeof s->q_scales[0]);
#pragma unroll
        for (int tile = 0; tile < FWD_SHARED::FP8_Q_TILES; tile++)
            load_fp8_tile<DIM>(
                q_buffer(s, at) + tile * FP8_TILE_ROWS * DIM, &s->q_scales[at.stage][tile],
                &a->fp8[OPERAND_Q],
                query_source<KIND>(a, work, (work->query / FP8_TILE_ROWS + tile) * FP8_TILE_ROWS),
                full);
    } else {
        produce_tile<FWD_SHARED::QUERY_TILE, DIM>(&s->trim, q_buffer(s, at), &a->q,
                                                  query_source<KIND>(a, work, work->query), full,
                                                  EVICT_FIRST);
    }
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_keys(const attn_fwd_args *a, FWD_SHARED *s, pipeline_state at,
                            tile_source keys) {
    mbarrier *full = &s->k_pipeline.full[at.stage];
    if constexpr (KIND == KIND_FP8) {
        mbarrier_arrive_expect_tx(full, sizeof s->k[0] + sizeof(fp8_scales));
        load_fp8_tile<DIM>(s->k[at.stage], &s->k_scales[at.phase][at.stage], &a->fp8[OPERAND_K],
                           keys, full);
    } else {
        produce_tile<FWD_SHARED::KEY_TILE, DIM>(&s->trim, s->k[at.stage], &a->k, keys, full,
                                                EVICT_NORMAL);
    }
}

template <FWD_TEMPLATE>
DEVICE_FN void produce_values(const attn_fwd_args *a, FWD_SHARED *s, pipeline_state at,
                              tile_source values) {
    mbarrier *full = &s->v_pipeline.full[at.stage];
    pipeline_wait_empty(&s->v_pipeline, at);
    if constexpr (KIND == KIND_FP8) {
        mbarrier_arrive_expect_tx(full, sizeof s->v[0]);
        load_fp8_tile<DIM>(s->v[at.stage], NULL, &a->fp8[OPERAND_V], values, full);
    } else {
        produce_tile<FWD_SHARED::KEY_TILE, VALUE_DIM(DIM)>(&s->trim, s->v[at.stage], &a->v, values,
                                                           full, EVICT_NORMAL);
    }
}

/* Describes the next tile at `at`, and starts on its queries. False when none is left. */
template <FWD_TEMPLATE>
DEVICE_FN bool take_tile(const attn_fwd_args *a, FWD_SHARED *s, pipeline_state at,
                         const mark_word **marks) {
    if (!schedule_advance<FWD_SHARED::QUERY_TILE, false, KIND == KIND_GENERAL>(
            &a->schedule, &a->batch, &s->cursor, take_unit))
        return false;
    fwd_work *work = &s->work[at.stage];
    if (FWD_SHARED::Q_BUFFERS > 1) pipeline_wait_empty(&s->q_pipeline, at);
    *marks = describe_work(a, s, work);
    if (FWD_SHARED::Q_BUFFERS > 1)
        produce_queries(a, s, at);
    else if (KIND != KIND_FP8)
        prefetch_tile<DIM>(&a->q, query_source<KIND>(a, work, work->query).at);
    return true;
}

template <FWD_TEMPLATE> DEVICE_FN void produce(const attn_fwd_args *a, FWD_SHARED *s) {
    pipeline_state q_at = {}, k_at = {};
    tile_source values = {{-1, 0, 0}, 0}; /* V follows K by one step, as the consumers need it */
    const mark_word *marks = NULL;
    schedule_begin(&s->cursor);
    while (take_tile(a, s, q_at, &marks)) {
        const fwd_work *work = &s->work[q_at.stage];
        const head_rows all_keys = rows_of_head<KIND>(a, OPERAND_K, work, s->cursor.sequence.keys,
                                                      (int)((unsigned)work->head / a->group));
        const int first = work->first_key_tile, last = work->last_key_tile;
#pragma unroll 1
        for (int tile = last, next; tile >= 0; tile = next) {
            next = last_shown_tile(marks, first, tile - 1);
            const fwd_step step = {next, tile_is_holed(marks, tile)};
            const tile_source keys =
                source_in<KIND>(a, OPERAND_K, all_keys, tile * FWD_SHARED::KEY_TILE);
            pipeline_wait_empty(&s->k_pipeline, k_at);
            if (KIND == KIND_GENERAL) s->step[k_at.stage] = step;
            produce_keys(a, s, k_at, keys);
            if (values.at.row >= 0)
                produce_values(a, s, pipeline_previous(&s->k_pipeline, k_at), values);
            values = keys;
            k_at = pipeline_next(&s->k_pipeline, k_at);
            if (FWD_SHARED::Q_BUFFERS == 1 && tile == last) {
                pipeline_wait_released(&s->q_pipeline, pipeline_previous(&s->q_pipeline, q_at));
                produce_queries(a, s, q_at);
            }
        }
        q_at = pipeline_next(&s->q_pipeline, q_at);
    }

    if (values.at.row >= 0) produce_values(a, s, pipeline_previous(&s->k_pipeline, k_at), values);
    pipeline_wait_empty(&s->q_pipeline, q_at);
    s->work[q_at.stage].last_key_tile = -1;
    mbarrier_arrive(&s->q_pipeline.full[q_at.stage]);
    if (trims<KIND>(a)) dismiss_trimmer(&s->trim);
}
