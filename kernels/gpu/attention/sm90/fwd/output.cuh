/* How a consumer warp of the forward ends a query tile. */
#pragma once

#include "gpu/attention/remainder.cuh"
#include "gpu/attention/sm90/fragment.cuh"
#include "gpu/attention/softmax.cuh"
#include "shared.cuh"

/* Writes the warp's rows to the partials. Without branches: after one that divides the warp, the
 * compiler would move the main loop's state out of uniform registers. */
template <variant_kind KIND, int COUNT>
DEVICE_FN void store_partials(const attn_fwd_args *a, const fwd_work *work, int warp_row,
                              const float (&out)[COUNT], const float (&lse)[2]) {
    const int lane = opaque_lane_index();
    const int64_t first_head =
        ((int64_t)work->split * a->batch.queries.count + work->batch) * a->heads + work->head;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = warp_row + lane / 4 + 8 * half;
        const int head = row >> a->partials.head_shift, query = query_in_row<KIND>(a, work, row);
        const bool is_real = head < a->partials.fold && query < work->band.seq_q;
        const int64_t index = (first_head + head) * a->batch.queries.rows + query;
        float2 *to = (float2 *)(a->partials.out + index * 2 * COUNT) + lane % 4;
#pragma unroll
        for (int i = 2 * half; i < COUNT; i += 4, to += 4)
            store_if(is_real, to, make_float2(out[i], out[i + 1]));
        store_if(is_real, a->partials.lse + index, lse[half]);
    }
}

/* Writes out, lse and the remainders for the query tile at `at`. */
template <tfan_dtype T, FWD_TEMPLATE>
DEVICE_FN void finish_tile(const attn_fwd_args *a, FWD_SHARED *s, pipeline_state at, int warp_row,
                           float (&out)[VALUE_DIM(DIM) / 2], running_softmax softmax) {
    const fwd_work *work = &s->work[at.stage];
    const int lane = opaque_lane_index();
    float factor[2], lse[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int query = query_in_row<KIND>(a, work, warp_row + lane / 4 + 8 * half);
        factor[half] = softmax_end(&softmax, half, work->sink,
                                   KIND == KIND_GENERAL ? a->options.dropout.gain : 1,
                                   query < work->band.seq_q, &lse[half]);
    }
    scale_rows(out, factor[0], factor[1]);

    if (FWD_SHARED::HAS_PARTIALS && a->partials.out) {
        store_partials<KIND>(a, work, warp_row, out, lse);
    } else {
        const int rows = work->queries.room - work->query - warp_row;
#pragma unroll
        for (int half = 0; half < 2; half++)
            store_if(lane % 4 == 0 && lane / 4 + 8 * half < rows,
                     a->lse + work->lse_offset + warp_row + lane / 4 + 8 * half, lse[half]);
        if (a->remainder)
            store_remainders<T>(a->remainder +
                                    (work->lse_offset + warp_row) * remainder_row_bytes(a->dim_v),
                                rows, a->dim_v, out);
        const global_rows to = {(uint16_t *)a->out.data + work->out_offset +
                                    warp_row * a->out.seq_stride,
                                a->out.seq_stride, rows, a->dim_v};
        if (FWD_SHARED::OUT_BYTES > 0)
            store_rows_by_panel<T>(to, out, out_staging(s, warp_row / FRAGMENT_ROWS));
        else
            store_rows<T, FWD_SHARED::QUERY_TILE>(to, out,
                                                  q_buffer(s, at) + warp_row * PANEL_ROW_BYTES);
    }
    __syncwarp();
    if (FWD_SHARED::Q_BUFFERS > 1) pipeline_release(&s->q_pipeline, at);
}
