/* Grouped products on the CPU. A task sums one tile of c, a block of depth at a time, from fp32
 * copies of its factors' panels. */
#include "gemm.h"

#include "cpu/isa/paths.h"
#include "shared/gemm_tiles.h"

/* Rows that are a power of two apart would crowd a few of the cache's sets. */
enum { ROW_PITCH = GEMM_TILE + LINE, CACHE_LINE_BYTES = LINE * sizeof(float), FP8_CODES = 256 };

typedef struct {
    float panels[FACTORS][GEMM_TILE * ROW_PITCH], transposed[GEMM_TILE * ROW_PITCH];
    float sums[GEMM_TILE * ROW_PITCH];
} worker_memory;

typedef struct {
    const tfan_gemm_params *p;
    const vector_kernels *vectors;
    worker_memory *workers;
    float decoded[FACTORS][FP8_CODES];
} gemm_tasks;

/* to[line][element], with FP8's scales applied. */
static void load_panel(const gemm_tasks *job, float *to, factor_side side, const gemm_tile *tile,
                       int block) {
    const tfan_factor *factor = factor_of(job->p, side);
    const bool by_rows = lines_are_rows(job->p, side);
    const factor_panel whole = panel_of(job->p, side, tile, factor->scales, by_rows);
    const factor_panel panel = panel_after(whole, by_rows, block * GEMM_TILE);
    const int64_t length = min_i64(panel.length, GEMM_TILE);
    const tfan_dtype dtype = factor->dtype;
    for (int line = 0; line < min_i64(panel.lines.count, GEMM_TILE); line++, to += ROW_PITCH) {
        const int source = source_line(factor, panel.lines.first + line);
        const bool exists = has_line(factor, source);
        const int64_t start = panel.origin + (exists ? source : 0) * panel.line_stride;
        if (!exists) {
            memset(to, 0, sizeof(float) * length);
        } else if (factor->scales) {
            const float scale = scale_of_block(scales_of_row(job->p, side, tile, line), block);
            const uint8_t *codes = (const uint8_t *)factor->data + start;
            for (int e = 0; e < length; e++) to[e] = job->decoded[side][codes[e]] * scale;
        } else if (panel.step == 1) {
            job->vectors->widen(to, element_at(factor->data, dtype, start), dtype, length);
        } else {
            for (int e = 0; e < length; e++)
                job->vectors->widen(to + e, element_at(factor->data, dtype, start + e * panel.step),
                                    dtype, 1);
        }
    }
}

static void sum_tile(const gemm_tasks *job, worker_memory *memory, const gemm_tile *tile) {
    const int rows = tile->rows[FACTOR_A].count, columns = tile->rows[FACTOR_B].count;
    const bool a_has_rows = lines_are_rows(job->p, FACTOR_A);
    const bool b_has_rows = lines_are_rows(job->p, FACTOR_B);
    tile_product product = {
        .c = memory->sums,
        .a = {memory->panels[FACTOR_A], a_has_rows ? ROW_PITCH : 1, a_has_rows ? 1 : ROW_PITCH},
        .b = b_has_rows ? memory->transposed : memory->panels[FACTOR_B],
        .pitch = ROW_PITCH,
        .rows = rows,
        .columns = columns};
    if (tile->depth.count == 0) memset(memory->sums, 0, sizeof(float) * rows * ROW_PITCH);
    for (int block = 0; block * GEMM_TILE < tile->depth.count; block++) {
        product.depth = tile_of_span(tile->depth, block).count;
        product.accumulate = block > 0;
        load_panel(job, memory->panels[FACTOR_A], FACTOR_A, tile, block);
        load_panel(job, memory->panels[FACTOR_B], FACTOR_B, tile, block);
        if (b_has_rows)
            job->vectors->transpose(memory->transposed, ROW_PITCH, memory->panels[FACTOR_B],
                                    ROW_PITCH, columns, product.depth);
        job->vectors->product(&product);
    }
}

static void add_stored(const gemm_tasks *job, float *sums, const void *stored, int count) {
    float terms[GEMM_TILE];
    job->vectors->widen(terms, stored, job->p->c.dtype, count);
    for (int j = 0; j < count; j++) sums[j] += terms[j];
}

static void store_tile(const gemm_tasks *job, float *sums, const gemm_tile *tile) {
    const tile_target target = target_of(job->p, tile);
    const tfan_dtype dtype = job->p->c.dtype;
    const int columns = tile->rows[FACTOR_B].count;
    for (int row = 0; row < tile->rows[FACTOR_A].count; row++, sums += ROW_PITCH) {
        void *c = element_at(target.corner, dtype, row * job->p->c.stride);
        if (target.bias) add_stored(job, sums, target.bias, columns);
        if (target.accumulates) {
            float rounded[GEMM_TILE];
            job->vectors->narrow(rounded, dtype, sums, columns);
            job->vectors->widen(sums, c, dtype, columns);
            add_stored(job, sums, rounded, columns);
        }
        job->vectors->narrow(c, dtype, sums, columns);
    }
}

static void tile_task(const void *argument, int64_t number, int worker) {
    const gemm_tasks *job = argument;
    const gemm_tile tile = gemm_tile_at(job->p, number);
    if (tile.rows[FACTOR_A].count == 0) return;
    sum_tile(job, &job->workers[worker], &tile);
    store_tile(job, job->workers[worker].sums, &tile);
}

/* Waking threads costs more than a small product does. */
static tfan_device with_useful_threads(const tfan_gemm_params *p, const tfan_device *device) {
    const double results = (double)p->m * (double)p->n;
    const double matrices = p->ragged == TFAN_RAGGED_K ? (double)p->groups.count : 1;
    const bool is_small = results * ((double)p->k + matrices) < 0x1p18;
    tfan_device useful = *device;
    useful.threads = is_small ? 1 : (int)min_i64(worker_count(device), gemm_tile_count(p));
    return useful;
}

int64_t gemm_cpu_scratch_bytes(const tfan_gemm_params *p, const tfan_device *device) {
    return with_useful_threads(p, device).threads * (int64_t)sizeof(worker_memory) +
           CACHE_LINE_BYTES;
}

void gemm_cpu(const tfan_gemm_params *p, void *memory, const tfan_device *device) {
    void *aligned = (char *)memory + -(uintptr_t)memory % CACHE_LINE_BYTES;
    gemm_tasks job = {.p = p, .vectors = chosen_path().vectors, .workers = aligned};
    for (int code = 0; p->a.scales && code < FP8_CODES; code++) {
        job.decoded[FACTOR_A][code] = fp8_decode(p->a.format, (uint8_t)code);
        job.decoded[FACTOR_B][code] = fp8_decode(p->b.format, (uint8_t)code);
    }
    const tfan_device useful = with_useful_threads(p, device);
    run_tasks(&useful, gemm_tile_count(p), tile_task, &job);
}
