/* Attention's weights, and dropout's mask, element by element. For any GPU. */
#include <math.h>

#include "elements.cuh"
#include "passes.h"
#include "shared/attention.h"
#include "shared/softmax.h"

DEVICE_FN float bias_at(const tfan_attn_matrix *bias, int64_t offset) {
    return widen(bias->dtype == TFAN_F32 ? ((const uint32_t *)bias->data)[offset]
                                         : ((const uint16_t *)bias->data)[offset],
                 bias->dtype);
}

/* For a key that the band shows. */
template <tfan_dtype T>
DEVICE_FN float score_of(const tfan_attn_params *p, attn_band band, int batch, int head, int query,
                         int key) {
    if (p->mask.data &&
        !((const uint8_t *)p->mask.data)[attn_matrix_offset(&p->mask, batch, head, query, key)])
        return -INFINITY;
    const uint16_t *q = (const uint16_t *)p->q.data + attn_offset(&p->q, batch, query, head);
    const uint16_t *k = (const uint16_t *)p->k.data +
                        attn_offset(&p->k, batch, key, head / (p->heads / p->kv_heads));
    float score = 0;
    for (int i = 0; i < p->dim; i += 8)
        score = dot_of_eights<T>(*(const uint4 *)(q + i), *(const uint4 *)(k + i), score);
    score *= p->scale;
    if (p->softcap > 0) score = p->softcap * tanhf(score / p->softcap);
    if (p->bias.data) {
        const float bias = bias_at(&p->bias, attn_matrix_offset(&p->bias, batch, head, query, key));
        if (bias <= hiding_bias(p->bias.dtype)) return -INFINITY;
        score += p->bias_before_scale ? p->scale * bias : bias;
    }
    if (p->slopes)
        score -= p->slopes[batch * p->slopes_batch_stride + head] *
                 fabsf((float)(key - (query + band.seq_k - band.seq_q)));
    return score;
}

template <tfan_dtype T>
static __global__ void __launch_bounds__(MATRIX_THREADS) attn_probs(
    KERNEL_ARGS(attn_matrix_args) a) {
    const tfan_attn_params *p = &a.p;
    for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
        const int64_t flat_head = row / p->seq_q;
        const int query = (int)(row % p->seq_q), batch = (int)(flat_head / p->heads);
        const attn_band band =
            attn_band_of(attn_window_of(p),
                         attn_span_of(&p->queries, (int)p->batch, (int)p->seq_q, batch).length,
                         attn_span_of(&p->keys, (int)p->batch, (int)p->seq_k, batch).length);
        const float lse = p->lse[row];
        const int begin = band_key_begin(band, query);
        const int end = lse == -INFINITY ? 0 : band_key_end(band, query);
        for (int key = (int)threadIdx.x; key < p->seq_k; key += MATRIX_THREADS) {
            float weight = 0;
            if (key >= begin && key < end &&
                (!a.dropout.threshold ||
                 dropout_keeps(p->seeds[flat_head], a.dropout.threshold, query, key))) {
                const float score =
                    score_of<T>(p, band, batch, (int)(flat_head % p->heads), query, key);
                /* lse was summed in another order, so a huge score can lie above it. */
                weight = a.dropout.gain * (score > lse ? 1 : expf(score - lse));
            }
            p->probs[row * p->seq_k + key] = weight;
        }
    }
}

static __global__ void __launch_bounds__(MATRIX_THREADS)
    attn_dropout_mask(KERNEL_ARGS(attn_matrix_args) a) {
    const tfan_attn_params *p = &a.p;
    const int batch = (int)p->batch;
    for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
        const int64_t flat_head = row / p->seq_q;
        const int position = (int)(row % p->seq_q);
        const int sequence = attn_is_packed(p)
                                 ? attn_sequence_at(p->queries.offsets, batch, position)
                                 : (int)(flat_head / p->heads);
        const attn_span queries = attn_span_of(&p->queries, batch, (int)p->seq_q, sequence);
        const attn_span keys = attn_span_of(&p->keys, batch, (int)p->seq_k, sequence);
        const int query = position - queries.start;
        for (int column = (int)threadIdx.x; column < p->seq_k; column += MATRIX_THREADS) {
            const int key = column - keys.start;
            a.keep[row * p->seq_k + column] =
                query >= 0 && query < queries.length && key >= 0 && key < keys.length &&
                (!a.dropout.threshold ||
                 dropout_keeps(p->seeds[sequence * p->heads + flat_head % p->heads],
                               a.dropout.threshold, query, key));
        }
    }
}

const void *const attn_probs_bf16_kernel = (const void *)attn_probs<TFAN_BF16>;
const void *const attn_probs_f16_kernel = (const void *)attn_probs<TFAN_F16>;
const void *const attn_dropout_mask_kernel = (const void *)attn_dropout_mask;
