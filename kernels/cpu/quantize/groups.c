/* The grouped quantiser. A task widens one tile of a band, and quantises it line by line for each
 * copy. */
#include "cpu/common/tasks.h"
#include "cpu/isa/clones.h"
#include "quantize.h"
#include "tile.h"

typedef struct {
    const grouped_job *job;
    bool measures;
} pass;

static void load_band_tile(source_tile *tile, const tfan_quantize_groups_params *p, band found,
                           int col) {
    tile->col = col;
    tile->rows = found.rows.count;
    tile->cols = within_tile(p->cols - col);
    for (int i = 0; i < tile->rows; i++) {
        const int row = source_row(p, found, i);
        if (row < 0) {
            memset(tile->values[i], 0, sizeof tile->values[i]);
        } else {
            load_tile_row(tile, i, p->x, p->dtype,
                          found.group * p->group_stride + row * p->row_stride, p->col_stride);
        }
    }
}

static void finish_copy(const pass *run, const source_tile *tile, band found, bool transposed) {
    const tfan_grouped_fp8 *y = &run->job->p.y;
    const tfan_fp8_copy *copy = copy_of(run->job, transposed);
    uint32_t *maxima = run->job->maxima[transposed];
    const band_lines lines = lines_of_tile(&run->job->p, found, (int)tile->col, transposed);
    uint32_t largest = y->scaling == TFAN_PER_TILE ? largest_in_square(tile, 0, 0, QUANT_TILE) : 0;
    /* An empty group has no line, and may still have a scale. */
    for (int i = 0; i < max_i64(lines.count, lines.scales); i++) {
        const int64_t place = lines.first_scale + i * lines.scale_step;
        float line[QUANT_TILE];
        read_line(line, tile, transposed, i);
        if (run->measures) {
            raise_to(&maxima[place], largest_of(line, QUANT_TILE, 0));
            continue;
        }
        if (maxima) largest = maxima[place];
        if (y->scaling == TFAN_PER_BLOCK) largest = largest_of(line, QUANT_TILE, 0);
        const float scale = fp8_scale(y->format, f32_from_bits(largest));
        if (i < lines.scales) copy->scales[place] = scale;
        if (i < lines.count && lines.length > 0)
            encode_line((uint8_t *)copy->data + lines.first_code + (int64_t)i * lines.stride,
                        y->format, line, lines.length, scale);
    }
}

static void run_tile(const void *argument, int64_t task, int worker) {
    (void)worker;
    const pass *run = argument;
    const tfan_quantize_groups_params *p = &run->job->p;
    const tfan_groups *groups = &p->groups;
    const int64_t across = tiles_of_bands(p).across;
    const int number = (int)(task / across), rows = (int)p->rows;
    const band found =
        p->is_stack
            ? band_of_stack(rows, number)
            : band_of_group(groups, rows, group_at_band(groups, (int)groups->count, rows, number),
                            number);
    if (!found.has_work) return;
    source_tile tile;
    load_band_tile(&tile, p, found, (int)(task % across) * QUANT_TILE);
    for (int transposed = 0; transposed < 2; transposed++)
        if (copy_of(run->job, transposed)->scales) finish_copy(run, &tile, found, transposed);
}
TASK_CLONES(run_tile)

void quantize_groups_cpu(const grouped_job *job, bool measures, const tfan_device *device) {
    const tile_grid grid = tiles_of_bands(&job->p);
    run_tasks(device, grid.down * grid.across, CHOSEN_CLONE(run_tile), &(pass){job, measures});
}
