/* RoPE's addressing and its arithmetic for one pair, and its CPU kernel.
 *
 * A pass reads its `source` and writes its `target`: x and y, or dy and dx. It multiplies each pair
 * by a 2 x 2 matrix, which the backward transposes. The norm's gradient is in norm.h. */
#pragma once

#include <math.h>

#include "common.h"
#include "turbofan/rope.h"

typedef struct {
    tfan_rope_params p;
    bool backward;
    /* Each has a column for each pair: cosines and sines, or the angles of its two sides. */
    tfan_rope_table entries[2];
} rope_pass;

/* ---- Heads ---- */

typedef struct {
    uint32_t batch, position;
} rope_token;

typedef struct {
    int part;
    uint32_t group, member;
} rope_head;

SHARED_FN int part_heads(const tfan_rope_part *part) {
    return (int)(part->groups * part->group_heads);
}

SHARED_FN int all_heads(const tfan_rope_params *p) {
    return part_heads(&p->parts[0]) + part_heads(&p->parts[1]) + part_heads(&p->parts[2]);
}

/* A token's heads are numbered through q, k and v. */
SHARED_FN int part_of_head(const tfan_rope_params *p, int number) {
    const int queries = part_heads(&p->parts[TFAN_ROPE_Q]);
    return (number >= queries) + (number >= queries + part_heads(&p->parts[TFAN_ROPE_K]));
}

SHARED_FN rope_head head_at(const tfan_rope_params *p, int number) {
    const int part = part_of_head(p, number);
    if (part > TFAN_ROPE_Q) number -= part_heads(&p->parts[TFAN_ROPE_Q]);
    if (part > TFAN_ROPE_K) number -= part_heads(&p->parts[TFAN_ROPE_K]);
    const uint32_t members = (uint32_t)p->parts[part].group_heads;
    const rope_head head = {part, (uint32_t)number / members, (uint32_t)number % members};
    return head;
}

SHARED_FN void *head_start(const tfan_heads *heads, tfan_dtype dtype, rope_token token,
                           rope_head head) {
    const int64_t *stride = heads->stride;
    return element_at(heads->data, dtype,
                      (head.group * stride[2] + head.member * stride[3]) +
                          (token.batch * stride[0] + token.position * stride[1]));
}

SHARED_FN const tfan_heads *source_of(const rope_pass *pass, int part) {
    return pass->backward ? &pass->p.parts[part].dy : &pass->p.parts[part].x;
}

SHARED_FN const tfan_heads *target_of(const rope_pass *pass, int part) {
    return pass->backward ? &pass->p.parts[part].dx : &pass->p.parts[part].y;
}

/* ---- Norms ---- */

enum { NORMED_PARTS = TFAN_ROPE_V };

SHARED_FN bool is_normed(const tfan_rope_params *p, int part) {
    return p->normed && part < NORMED_PARTS;
}

SHARED_FN bool sums_weights(const rope_pass *pass) {
    const tfan_rope_part *parts = pass->p.parts;
    return pass->backward && (parts[TFAN_ROPE_Q].dweight.data || parts[TFAN_ROPE_K].dweight.data);
}

/* `weight` is 0 where the part has none. */
SHARED_FN float head_gain(const tfan_rope_params *p, int part, float weight) {
    return p->zero_centered || !p->parts[part].weight.data ? 1 + weight : weight;
}

/* ---- Pairs ---- */

SHARED_FN bool source_is_adjacent(const rope_pass *pass) {
    const tfan_rope_pairs pairs = pass->p.rotation.pairs;
    return pass->backward ? pairs == TFAN_ROPE_ADJACENT : pairs != TFAN_ROPE_HALVES;
}

SHARED_FN bool target_is_adjacent(const rope_pass *pass) {
    const tfan_rope_pairs pairs = pass->p.rotation.pairs;
    return pass->backward ? pairs != TFAN_ROPE_HALVES : pairs == TFAN_ROPE_ADJACENT;
}

/* Among the turned features. `side` is 0 for a and 1 for b. */
SHARED_FN int pair_column(bool adjacent, int pairs, int pair, int side) {
    return adjacent ? 2 * pair + side : pair + side * pairs;
}

typedef struct __attribute__((aligned(16))) {
    float matrix[2][2];
} rope_turn;

SHARED_FN rope_turn turn_by(float cosine, float sine) {
    const rope_turn turn = {{{cosine, -sine}, {sine, cosine}}};
    return turn;
}

SHARED_FN float turned(const rope_turn *turn, int side, float a, float b) {
    return turn->matrix[side][0] * a + turn->matrix[side][1] * b;
}

/* ---- Tables ---- */

SHARED_FN int64_t index_at(const tfan_rope_indices *indices, int64_t batch, int64_t entry) {
    const int64_t at = batch * indices->stride[0] + entry * indices->stride[1];
    return indices->is_int64 ? ((const int64_t *)indices->data)[at]
                             : ((const int32_t *)indices->data)[at];
}

/* An offset that is no uint32 is a wrong one, and only has to give some row. */
SHARED_FN uint32_t offset_at(const tfan_rope_packing *packing, uint32_t sequence) {
    return (uint32_t)index_at(&packing->offsets, 0, sequence);
}

SHARED_FN int64_t packed_row(const tfan_rope_packing *packing, int64_t rows, uint32_t token) {
    const uint32_t ranks = packing->ranks > 1 ? (uint32_t)packing->ranks : 1;
    const uint32_t sequences = (uint32_t)packing->sequences;
    uint32_t sequence = 0;
    for (uint32_t end = sequences; end - sequence > 1;) {
        const uint32_t middle = (sequence + end) / 2;
        if (offset_at(packing, middle) <= (uint64_t)token * ranks)
            sequence = middle;
        else
            end = middle;
    }
    const uint32_t offset = offset_at(packing, sequence);
    int64_t row = (int64_t)token - offset / ranks;
    if (ranks > 1) {
        const uint32_t length = offset_at(packing, sequence + 1) - offset;
        const int64_t chunk = length / ranks / 2;
        row += row < chunk ? packing->rank * chunk : length - (packing->rank + 2) * chunk;
    }
    const bool continues = packing->start == TFAN_ROPE_CONTINUE_IF_WHOLE
                               ? offset_at(packing, sequences) == rows
                               : packing->start == TFAN_ROPE_CONTINUE;
    return max_i64(0, min_i64(continues ? row + offset : row, rows - 1));
}

SHARED_FN int64_t table_row(const tfan_rotation *rotation, rope_token token) {
    if (rotation->positions.data)
        return index_at(&rotation->positions, token.batch, token.position);
    if (!rotation->packing.offsets.data) return token.position;
    return packed_row(&rotation->packing, rotation->rows, token.position);
}

SHARED_FN bool is_row(const tfan_rotation *rotation, int64_t row) {
    return row >= 0 && row < rotation->rows;
}

SHARED_FN int64_t entry_index(const tfan_rope_table *table, rope_token token, int64_t row,
                              uint32_t pair) {
    return token.batch * table->stride[0] + row * table->stride[1] + pair * table->stride[2];
}

SHARED_FN void cos_and_sin(float *cosine, float *sine, float angle, float scale) {
#ifdef __cplusplus
    sincosf(angle, sine, cosine);
#else
    *cosine = cosf(angle), *sine = sinf(angle);
#endif
    *cosine *= scale, *sine *= scale;
}

SHARED_FN rope_turn turn_of(const rope_pass *pass, float first_entry, float second_entry) {
    const tfan_rotation *rotation = &pass->p.rotation;
    float cos_a = first_entry, sin_a = second_entry;
    if (rotation->angles.data) cos_and_sin(&cos_a, &sin_a, first_entry, rotation->scale);
    float cos_b = cos_a, sin_b = sin_a;
    if (rotation->angles.data && second_entry != first_entry)
        cos_and_sin(&cos_b, &sin_b, second_entry, rotation->scale);
    const rope_turn turn = {
        {{cos_a, pass->backward ? sin_b : -sin_a}, {pass->backward ? -sin_a : sin_b, cos_b}}};
    return turn;
}

/* The pass has been checked, and has elements. */
size_t rope_cpu_workspace(const rope_pass *pass);
void rope_cpu(const rope_pass *pass, const tfan_device *device, void *workspace);
