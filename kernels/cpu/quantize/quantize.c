/* The quantisers. A task widens one tile of x, and quantises it line by line for each copy. */
#include "quantize.h"

#include "cpu/common/tasks.h"
#include "cpu/isa/clones.h"
#include "tile.h"

enum { MX_BLOCKS = QUANT_TILE / MX_BLOCK };

static void load_tile(source_tile *tile, const tfan_quantize_params *p, tile_grid grid,
                      int64_t number) {
    tile->row = number / grid.across * QUANT_TILE;
    tile->col = number % grid.across * QUANT_TILE;
    tile->rows = within_tile(p->rows - tile->row);
    tile->cols = within_tile(p->cols - tile->col);
    for (int i = 0; i < tile->rows; i++)
        load_tile_row(tile, i, p->x, p->dtype, (tile->row + i) * p->row_stride, p->col_stride);
}

static void report_amax(const tfan_quantize_params *p, const source_tile *tile) {
    raise_to(p->y.amax, reported_amax(largest_in_square(tile, 0, 0, QUANT_TILE)));
}

static void measure_tile(const void *argument, int64_t number, int worker) {
    (void)worker;
    const quantize_job *job = argument;
    source_tile tile;
    load_tile(&tile, &job->p, tiles_of_source(&job->p), number);
    if (job->p.y.amax) report_amax(&job->p, &tile);
    for (int i = 0; job->row_maxima && i < tile.rows; i++)
        raise_to(&job->row_maxima[tile.row + i], largest_of(tile.values[i], tile.cols, 0));
    for (int j = 0; job->col_maxima && j < tile.cols; j++) {
        float line[QUANT_TILE];
        read_line(line, &tile, true, j);
        raise_to(&job->col_maxima[tile.col + j], largest_of(line, tile.rows, 0));
    }
}
TASK_CLONES(measure_tile)

static void write_fp8(const quantize_job *job, const source_tile *tile, copy_tile part) {
    const tfan_quantize_params *p = &job->p;
    const tfan_format format = p->y.format;
    const uint32_t *maxima = part.transposed ? job->col_maxima : job->row_maxima;
    const int real_rows = part.transposed ? tile->cols : tile->rows;
    uint32_t amax = p->y.scaling == TFAN_PER_TENSOR ? f32_bits(amax_in_force(p))
                    : p->y.scaling == TFAN_PER_TILE ? largest_in_square(tile, 0, 0, QUANT_TILE)
                                                    : 0;
    if (p->y.scaling == TFAN_PER_TILE)
        store_tile_scale(&p->y, part, fp8_scale(format, f32_from_bits(amax)));
    const line_scales scales = line_scales_of(&p->y, part);
    for (int i = 0; i < part.rows; i++) {
        const int64_t row = part.row + i;
        float line[QUANT_TILE];
        read_line(line, tile, part.transposed, i);
        if (p->y.scaling == TFAN_PER_ROW) amax = i < real_rows ? maxima[row] : 0;
        if (p->y.scaling == TFAN_PER_BLOCK) amax = largest_of(line, QUANT_TILE, 0);
        const float scale = fp8_scale(format, f32_from_bits(amax));
        if (scales.first) scales.first[i * scales.step] = scale;
        if (part.cols == 0) continue;
        uint8_t *codes = (uint8_t *)part.copy->data + row * part.copy->cols + part.col;
        encode_line(codes, format, line, part.cols, scale);
    }
}

/* `index` is the block's first element's in its copy. */
static void encode_mx_block(const quantize_job *job, copy_tile part, int64_t index,
                            const float *values, uint8_t scale) {
    uint8_t codes[MX_BLOCK] = {0};
    if (scale != E8M0_NAN && job->p.seed) {
        const block_draws draws =
            rounding_draws(*job->p.seed, part.transposed != job->exchanged, index);
        for (int i = 0; i < MX_BLOCK; i++)
            codes[i] = e2m1_encode_stochastic(values[i] * e8m0_reciprocal(scale),
                                              (uint8_t)(draws.word[i / 4] >> i % 4 * 8));
    } else if (scale != E8M0_NAN) {
        for (int i = 0; i < MX_BLOCK; i++)
            codes[i] = e2m1_encode(values[i] * e8m0_reciprocal(scale));
    }
    uint8_t *pairs = (uint8_t *)part.copy->data + index / 2;
    for (int i = 0; i < MX_BLOCK / 2; i++)
        pairs[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
}

static void write_mxfp4(const quantize_job *job, const source_tile *tile, copy_tile part) {
    const tfan_quantize_params *p = &job->p;
    uint32_t amax[MX_BLOCKS] = {0};
    for (int i = 0; i < part.rows; i++) {
        float line[QUANT_TILE];
        read_line(line, tile, part.transposed, i);
        if (part.copy->hadamard) {
            for (int j = 0; j < QUANT_TILE; j++) line[j] *= 0.25f;
            for (int j = 0; j < QUANT_TILE; j += HADAMARD_SIZE) hadamard_butterflies(line + j);
        }
        for (int block = 0; block < part.cols / MX_BLOCK; block++) {
            const int j = block * MX_BLOCK;
            if (p->y.scaling == TFAN_PER_BLOCK) {
                amax[block] = largest_of(line + j, MX_BLOCK, 0);
            } else if (i % MX_BLOCK == 0) {
                amax[block] = part.transposed ? largest_in_square(tile, j, i, MX_BLOCK)
                                              : largest_in_square(tile, i, j, MX_BLOCK);
            }
            const int64_t row = part.row + i, col = part.col + j;
            const uint8_t scale = e8m0_scale(p->scale_rule, f32_from_bits(amax[block]));
            ((uint8_t *)part.copy->scales)[mx_scale_index(&p->y, part.copy, row, col)] = scale;
            encode_mx_block(job, part, row * part.copy->cols + col, line + j, scale);
        }
    }
}

static void quantize_tile(const void *argument, int64_t number, int worker) {
    (void)worker;
    const quantize_job *job = argument;
    source_tile tile;
    load_tile(&tile, &job->p, tiles_of_copies(&job->p.y), number);
    if (is_delayed(&job->p)) report_amax(&job->p, &tile);
    for (int transposed = 0; transposed < 2; transposed++) {
        const copy_tile part = part_of(&job->p.y, transposed, tile.row, tile.col);
        if (part.rows <= 0) continue;
        if (job->p.y.format == TFAN_E2M1) {
            write_mxfp4(job, &tile, part);
        } else {
            write_fp8(job, &tile, part);
        }
    }
}
TASK_CLONES(quantize_tile)

void quantize_cpu(const quantize_job *job, tfan_workspace maxima, const tfan_device *device) {
    const tfan_quantize_params *p = &job->p;
    const tile_grid source = tiles_of_source(p), copies = tiles_of_copies(&p->y);
    if (maxima.bytes > 0) {
        memset(maxima.data, 0, maxima.bytes);
        if (!is_delayed(p))
            run_tasks(device, source.down * source.across, CHOSEN_CLONE(measure_tile), job);
    }
    if (!has_copies(&p->y)) return;
    run_tasks(device, copies.down * copies.across, CHOSEN_CLONE(quantize_tile), job);
    if (p->y.scaling == TFAN_PER_TENSOR) store_final_scale(p);
}
