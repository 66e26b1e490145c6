/* The dequantisers. Tasks take equal spans of the elements, whatever the rows' length. */
#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"
#include "quantize.h"

enum { SPAN = 1 << 14 };

typedef struct {
    const tfan_dequantize_params *p;
    float decoded[256]; /* by code */
} dequantize_job;

static void dequantize_fp8_span(const void *argument, int64_t span, int worker) {
    (void)worker;
    const dequantize_job *job = argument;
    const tfan_dequantize_params *p = job->p;
    const scale_map map = scale_map_of(p);
    const int64_t end = min_i64((span + 1) * SPAN, p->rows * p->cols);
    for (int64_t at = span * SPAN, count = 0; at < end; at += count) {
        const int64_t row = at / p->cols, col = at % p->cols;
        count = min_i64(QUANT_TILE - col % QUANT_TILE, min_i64(p->cols - col, end - at));
        const float scale = scale_at(p->scales, map, row, col);
        const uint8_t *codes = (const uint8_t *)p->data + at;
        float values[QUANT_TILE];
        for (int i = 0; i < count; i++) values[i] = job->decoded[codes[i]] * scale;
        narrow(element_at(p->y, p->dtype, at), p->dtype, values, count);
    }
}

static void dequantize_mxfp4_span(const void *argument, int64_t span, int worker) {
    (void)worker;
    const dequantize_job *job = argument;
    const tfan_dequantize_params *p = job->p;
    const int64_t end = min_i64((span + 1) * SPAN, p->rows * p->cols);
    for (int64_t at = span * SPAN; at < end; at += MX_BLOCK) {
        const float scale = e8m0_decode(((const uint8_t *)p->scales)[at / MX_BLOCK]);
        const uint8_t *pairs = (const uint8_t *)p->data + at / 2;
        float values[MX_BLOCK];
        for (int i = 0; i < MX_BLOCK / 2; i++) {
            values[2 * i] = job->decoded[pairs[i] & 15] * scale;
            values[2 * i + 1] = job->decoded[pairs[i] >> 4] * scale;
        }
        narrow(element_at(p->y, p->dtype, at), p->dtype, values, MX_BLOCK);
    }
}

void dequantize_cpu(const tfan_dequantize_params *p, const tfan_device *device) {
    const bool is_mx = p->format == TFAN_E2M1;
    dequantize_job job = {.p = p};
    for (uint32_t code = 0; code < (is_mx ? 16 : 256); code++)
        job.decoded[code] = is_mx ? e2m1_decode(code) : fp8_decode(p->format, (uint8_t)code);
    run_tasks(device, ceil_div(p->rows * p->cols, SPAN),
              is_mx ? dequantize_mxfp4_span : dequantize_fp8_span, &job);
}
