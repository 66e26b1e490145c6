/* Which tile a block takes. */
#pragma once

#include "gpu/attention/elements.cuh"
#include "kernels.h"

typedef struct {
    attn_sequence sequence;
    attn_band band;
    int batch; /* the sequence's coordinate in the tensors' first dimension */
    int head;  /* among those that blocks take in one sequence */
    int tile;  /* counted from the sequence's start; it may lie past the end */
} block_work;

DEVICE_FN attn_span uniform_span(attn_span span) {
    return {uniform(span.start), uniform(span.room), uniform(span.length)};
}

/* Key tiles go first to last and query tiles last to first: under a causal mask, longest first. */
DEVICE_FN block_work work_of(const portable_problem *p, unsigned block, int sequence_heads,
                             bool of_keys, int tile_rows, int later_sequences = 0) {
    const batch_side *side = of_keys ? &p->batch.keys : &p->batch.queries;
    int rank;
    const int head = place_ranked(block, p->block_heads, p->tiles, p->section_tiles, &rank);
    const int batch = head / sequence_heads + later_sequences;
    const int scratch_tile = of_keys ? rank : p->tiles - 1 - rank;
    const attn_sequence found =
        sequence_of(&p->batch, sequence_of_scratch_tile(side, tile_rows, batch, scratch_tile));
    const attn_sequence sequence = {uniform(found.index), uniform_span(found.queries),
                                    uniform_span(found.keys)};
    const attn_band band = band_of(&p->batch, &sequence);
    const int start = of_keys ? sequence.keys.start : sequence.queries.start;
    return {sequence,
            {band.seq_q, band.seq_k, uniform(band.lowest), uniform(band.highest)},
            uniform(batch),
            uniform(head % sequence_heads),
            uniform(scratch_tile) - first_scratch_tile(side, tile_rows, sequence.index, start)};
}

/* A head's real rows from `position` on. */
DEVICE_FN global_rows real_rows(const tfan_attn_tensor *t, const block_work *work, attn_span span,
                                int position, int head, int dim) {
    return rows_at(t, {span.start + position, head, work->batch}, span.length - position, dim);
}

/* The same with the padding after them. */
DEVICE_FN global_rows all_rows(const tfan_attn_tensor *t, const block_work *work, attn_span span,
                               int position, int head, int dim) {
    return rows_at(t, {span.start + position, head, work->batch}, span.room - position, dim);
}
