/* The grouped quantiser. This trial also checks each bit, against tfan_quantize. */
#include "grouped_fp8.h"

#include <stdlib.h>
#include <string.h>

static tfan_status quantize_groups(const void *p, const tfan_device *device,
                                   tfan_workspace workspace) {
    return tfan_quantize_groups(p, device, workspace);
}

static tfan_status quantize_groups_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_quantize_groups_workspace(p, device, bytes);
}

/* ---- Layouts, as the header states them ---- */

typedef struct {
    int64_t bytes, scales;
} copy_size;

static copy_size size_of_copy(const tfan_quantize_groups_params *p, tfan_scaling scaling,
                              bool transposed) {
    const int64_t count = p->groups.count, bands = p->rows / 128 + count;
    const int64_t r = transposed ? p->cols : p->rows, c = transposed ? p->rows : p->cols;
    const int64_t matrices = p->is_stack ? count : 1;
    const bool in_bands = transposed && !p->is_stack;
    const int64_t scales[] = {count, (in_bands ? count : matrices) * r,
                              (in_bands ? bands : ceil_div(c, 128)) * r,
                              count * ceil_div(r, 128) * ceil_div(c, 128)};
    return (copy_size){r * (in_bands ? bands * 128 : matrices * round_up(c, 16)), scales[scaling]};
}

typedef struct {
    int64_t number, first, rows;
} group;

static group group_of(const tfan_quantize_groups_params *p, int64_t g) {
    const int32_t *offsets = p->groups.offsets;
    return offsets ? (group){g, offsets[g], offsets[g + 1] - offsets[g]} : (group){g, 0, p->rows};
}

/* Puts the group's own copy where it belongs among all of them. */
static void place_copy(tfan_fp8_copy all, const tfan_quantize_groups_params *p, group g,
                       bool transposed, tfan_quantized own) {
    const tfan_scaling scaling = p->y.scaling;
    const bool in_bands = transposed && !p->is_stack;
    const int64_t blocks = ceil_div(own.cols, 128), band = g.first / 128 + g.number;
    const int64_t first = in_bands || p->is_stack ? g.number * own.rows : g.first;
    const float *scales = own.scales;
    for (int64_t i = 0; i < own.rows; i++) {
        if (scaling == TFAN_PER_ROW) all.scales[first + i] = scales[i];
        for (int64_t b = 0; b < blocks; b++) {
            const int64_t line = (band + b) * own.rows + i, tile = i / 128 * blocks + b;
            memcpy((uint8_t *)all.data + (in_bands ? line * 128 : (first + i) * own.cols + b * 128),
                   (uint8_t *)own.data + i * own.cols + b * 128, min_i64(128, own.cols - b * 128));
            if (scaling == TFAN_PER_BLOCK)
                all.scales[in_bands ? line : b * p->rows + first + i] = scales[i * blocks + b];
            if (scaling == TFAN_PER_TILE)
                all.scales[g.number * ceil_div(own.rows, 128) * blocks + tile] = scales[tile];
        }
    }
    if (scaling == TFAN_PER_TENSOR) all.scales[g.number] = *scales;
}

/* ---- The reference ---- */

static void *filled(int64_t bytes, uint8_t fill) {
    void *data = aligned_alloc(16, round_up(bytes + 1, 16));
    EXPECT(data);
    return memset(data, fill, bytes);
}

static void *gathered(const tfan_quantize_groups_params *p, group g) {
    void *x = filled(g.rows * p->cols * dtype_bytes(p->dtype), 0);
    for (int64_t i = 0; i < g.rows; i++) {
        const int64_t row = p->gather ? p->gather[g.first + i] : g.first + i;
        if (p->gather && (row < 0 || row >= p->source_rows)) continue;
        const int64_t start = (p->is_stack ? g.number * p->group_stride : 0) + row * p->row_stride;
        for (int64_t j = 0; j < p->cols; j++)
            memcpy(element_at(x, p->dtype, i * p->cols + j),
                   element_at(p->x, p->dtype, start + j * p->col_stride), dtype_bytes(p->dtype));
    }
    return x;
}

static tfan_quantized new_copy(int64_t rows, int64_t cols) {
    return (tfan_quantized){filled(rows * cols, 0), filled(4 * (rows + 1) * (cols / 128 + 1), 0),
                            rows, cols, false};
}

static void quantize_alone(const tfan_fp8_copy all[2], const tfan_quantize_groups_params *p,
                           group g) {
    float amax;
    const tfan_quantize_params alone = {
        .x = gathered(p, g),
        .dtype = p->dtype,
        .rows = g.rows,
        .cols = p->cols,
        .row_stride = p->cols,
        .col_stride = 1,
        .y = {.format = p->y.format,
              .scaling = p->y.scaling,
              .plain = new_copy(g.rows, round_up(p->cols, 16)),
              .transposed = new_copy(p->cols, round_up(g.rows, p->is_stack ? 16 : 128)),
              .amax = p->y.scaling == TFAN_PER_TENSOR ? &amax : NULL}};
    const tfan_device device = draw_device();
    const int64_t bytes = 4 * (g.rows + p->cols);
    const tfan_workspace workspace = {filled(bytes, 0), bytes};
    const tfan_status status = tfan_quantize(&alone, &device, workspace);
    expect(status.code == TFAN_OK, "the reference succeeds", status.why);
    for (int transposed = 0; transposed < 2; transposed++) {
        const tfan_quantized own = transposed ? alone.y.transposed : alone.y.plain;
        place_copy(all[transposed], p, g, transposed, own);
        free(own.data), free(own.scales);
    }
    free((void *)alone.x), free(workspace.data);
}

void expect_grouped_fp8(const tfan_quantize_groups_params *p) {
    const tfan_fp8_copy found[] = {p->y.plain, p->y.transposed};
    if (!found[0].scales && !found[1].scales) return;
    tfan_fp8_copy expected[2];
    copy_size sizes[2];
    for (int i = 0; i < 2; i++) {
        sizes[i] = size_of_copy(p, p->y.scaling, i);
        expected[i] =
            (tfan_fp8_copy){filled(sizes[i].bytes, 0xFF), filled(4 * sizes[i].scales, 0xFF)};
    }
    for (int64_t g = 0; g < p->groups.count; g++) quantize_alone(expected, p, group_of(p, g));
    for (int i = 0; i < 2; i++) {
        const char *which = i ? "transposed" : "plain";
        if (found[i].scales)
            expect(memcmp((void *)found[i].scales, (void *)expected[i].scales,
                          4 * sizes[i].scales) == 0,
                   "tfan_quantize's scales", which);
        if (found[i].data)
            expect(memcmp(found[i].data, expected[i].data, sizes[i].bytes) == 0,
                   "tfan_quantize's codes", which);
        free(expected[i].data), free(expected[i].scales);
    }
}

/* ---- Draws ---- */

tfan_grouped_fp8 draw_grouped_fp8(const tfan_quantize_groups_params *p) {
    tfan_grouped_fp8 y = {.format = (tfan_format)between(0, 3),
                          .scaling = one_in(2)     ? (tfan_scaling)between(0, TFAN_PER_ROW)
                                     : p->is_stack ? TFAN_PER_TILE
                                                   : TFAN_PER_BLOCK};
    const int64_t left_out = between(0, 3);
    for (int transposed = 0; transposed < 2; transposed++) {
        const copy_size size = size_of_copy(p, y.scaling, transposed);
        if (transposed != left_out)
            *(transposed ? &y.transposed : &y.plain) = (tfan_fp8_copy){
                aligned(OUTPUT, BYTES, size.bytes), dense(OUTPUT, FLOATS, size.scales)};
    }
    return y;
}

void spoil_groups(tfan_groups groups, int64_t rows) {
    for (int64_t g = 0; groups.offsets && g <= groups.count; g++)
        ((int32_t *)groups.offsets)[g] = (int32_t)(one_in(3) ? wild() : between(0, rows));
}

/* Lines get maxima of their own, and rows in no group get NaNs. */
static void vary_source(const tfan_quantize_groups_params *p, int64_t matrices, int64_t rows) {
    const group last = group_of(p, p->groups.count - 1);
    for (int64_t i = 0; i < matrices * rows && p->cols > 0; i++) {
        const int64_t start = i / rows * p->group_stride + i % rows * p->row_stride;
        const bool is_read = p->gather || i % rows < last.first + last.rows;
        for (int64_t left = 1 + p->cols / 64; left > 0; left--)
            set_value(p->x, p->dtype, start + between(0, p->cols - 1) * p->col_stride,
                      is_read ? (float)between(-9000, 9000) / 100 : NAN);
    }
}

static void draw_grouped_source(tfan_quantize_groups_params *p) {
    const bool has_rows = !one_in(4), is_aligned = has_rows && !one_in(4);
    p->is_stack = one_in(3);
    p->dtype = draw_dtype();
    p->rows = draw_size(one_in(2) ? 400 : 40);
    p->cols = round_up(draw_size(one_in(3) ? 260 : 40), is_aligned ? 8 : 1);
    p->groups = p->is_stack ? (tfan_groups){NULL, between(1, 3)} : draw_groups(p->rows);
    if (!p->is_stack && one_in(2)) {
        int32_t *gather = dense(INPUT, INTS, p->rows);
        p->gather = gather, p->source_rows = draw_size(60);
        for (int64_t i = 0; i < p->rows; i++)
            gather[i] = (int32_t)(one_in(30) ? wild() : between(-1, p->source_rows));
    }
    const int64_t matrices = p->is_stack ? p->groups.count : 1,
                  rows = p->gather ? p->source_rows : p->rows;
    int64_t strides[3] = {0, 0, 1};
    const extents shape = {
        has_rows ? 2 : 3, {matrices, rows, p->cols}, has_rows ? p->cols : 1, is_aligned};
    p->x = strided(INPUT, p->dtype, shape, strides);
    p->group_stride = strides[0], p->row_stride = strides[1], p->col_stride = strides[2];
    vary_source(p, matrices, rows);
}

static void refuse_groups(api_call call, tfan_quantize_groups_params *p) {
    static const int32_t other[4];
    prepare_buffers(0xFF);
    REFUSES(call, p->dtype, NOT_AN_ENUM);
    REFUSES(call, p->rows, OUTSIDE(0, 1 << 30));
    REFUSES(call, p->cols, OUTSIDE(0, 1 << 30));
    REFUSES(call, p->groups.count, OUTSIDE(1, TFAN_MAX_GROUPS));
    REFUSES(call, p->y.format, one_in(2) ? TFAN_E2M1 : NOT_AN_ENUM);
    REFUSES(call, p->y.scaling,
            one_in(2)     ? NOT_AN_ENUM
            : p->is_stack ? TFAN_PER_BLOCK
                          : TFAN_PER_TILE);
    if (p->is_stack) REFUSES(call, p->groups.offsets, other);
    if (p->is_stack) REFUSES(call, p->gather, other);
    if (p->gather) REFUSES(call, p->source_rows, OUTSIDE(0, 1 << 30));
    if (p->rows == 0 || p->cols == 0) return;
    if (!p->gather || p->source_rows > 0) REFUSES(call, p->x, NULL);
    tfan_fp8_copy *copy = p->y.plain.scales ? &p->y.plain : &p->y.transposed;
    REFUSES(call, copy->data, one_in(2) ? NULL : (char *)copy->data + 8);
    REFUSES(call, copy->scales, NULL);
}

TRIAL(quantize_groups) {
    tfan_quantize_groups_params p = {0};
    draw_grouped_source(&p);
    p.y = draw_grouped_fp8(&p);
    const api_call call = {&p, quantize_groups, quantize_groups_query};
    expect_success(call);
    expect_grouped_fp8(&p);
    refuse_groups(call, &p);
    if (p.is_stack && one_in(2)) expect_results(call);
    if (p.groups.offsets && one_in(2)) spoil_groups(p.groups, p.rows), expect_success(call);
    for (int round = 0; round < 20; round++) {
        SCRAMBLE(&p.rows, &p.cols, &p.groups.count, &p.row_stride);
        expect_an_answer(call, false);
    }
}
