/* The dequantisers. Tasks take equal spans of the elements, whatever the rows' length. */
#include "cpu/common/elements.h"
#include "cpu/common/tasks.h"
#include "quantize.h"

enum { SPAN = 1 << 14 };

typedef struct {
    dequantize_job job;
    float decoded[256]; /* by code */
} dequantize_task;

static void dequantize_fp8_span(const void *argument, int64_t span, int worker) {
    (void)worker;
    const dequantize_task *task = argument;
    const dequantize_job *job = &task->job;
    const tfan_quantized *x = &job->x.plain;
    const scale_map map = scale_map_of(&job->x);
    const int64_t end = min_i64((span + 1) * SPAN, x->rows * x->cols);
    for (int64_t at = span * SPAN, count = 0; at < end; at += count) {
        const int64_t row = at / x->cols, col = at % x->cols;
        count = min_i64(QUANT_TILE - col % QUANT_TILE, min_i64(x->cols - col, end - at));
        const float scale = scale_at(x->scales, map, row, col);
        const uint8_t *codes = (const uint8_t *)x->data + at;
        float values[QUANT_TILE];
        for (int i = 0; i < count; i++) values[i] = task->decoded[codes[i]] * scale;
        narrow(element_at(job->y, job->dtype, at), job->dtype, values, count);
    }
}

static void dequantize_mxfp4_span(const void *argument, int64_t span, int worker) {
    (void)worker;
    const dequantize_task *task = argument;
    const dequantize_job *job = &task->job;
    const tfan_quantized *x = &job->x.plain;
    const int64_t end = min_i64((span + 1) * SPAN, x->rows * x->cols);
    for (int64_t at = span * SPAN; at < end; at += MX_BLOCK) {
        const float scale = e8m0_decode(((const uint8_t *)x->scales)[at / MX_BLOCK]);
        const uint8_t *pairs = (const uint8_t *)x->data + at / 2;
        float values[MX_BLOCK];
        for (int i = 0; i < MX_BLOCK / 2; i++) {
            values[2 * i] = task->decoded[pairs[i] & 15] * scale;
            values[2 * i + 1] = task->decoded[pairs[i] >> 4] * scale;
        }
        narrow(element_at(job->y, job->dtype, at), job->dtype, values, MX_BLOCK);
    }
}

void dequantize_cpu(const dequantize_job *job, const tfan_device *device) {
    const tfan_format format = job->x.format;
    const bool is_mx = format == TFAN_E2M1;
    dequantize_task task = {.job = *job};
    for (uint32_t code = 0; code < (is_mx ? 16 : 256); code++)
        task.decoded[code] = is_mx ? e2m1_decode(code) : fp8_decode(format, (uint8_t)code);
    run_tasks(device, ceil_div(job->x.plain.rows * job->x.plain.cols, SPAN),
              is_mx ? dequantize_mxfp4_span : dequantize_fp8_span, &task);
}
