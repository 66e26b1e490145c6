/* Random calls of RoPE. */
#include "harness.h"

static tfan_status rope_fwd(const void *p, const tfan_device *device, tfan_workspace unused) {
    (void)unused;
    return tfan_rope_fwd(p, device);
}

static tfan_status rope_bwd(const void *p, const tfan_device *device, tfan_workspace workspace) {
    return tfan_rope_bwd(p, device, workspace);
}

static tfan_status rope_bwd_query(const void *p, const tfan_device *device, size_t *bytes) {
    return tfan_rope_bwd_workspace(p, device, bytes);
}

static tfan_rope_table draw_table(const tfan_rope_params *p, int64_t columns) {
    tfan_rope_table table;
    const extents shape = {3, {p->batch, p->rotation.rows, columns}, 1, false};
    table.data = strided(INPUT, p->rotation.dtype, shape, table.stride);
    return table;
}

/* Multiples of `step`, or their running sums from 0. A GPU may get any values. */
static tfan_rope_indices draw_indices(int64_t count, int64_t most, bool rising, int64_t step) {
    const bool is_int64 = one_in(2), are_wild = on_gpu && one_in(3);
    void *data = dense(INPUT, is_int64 ? LONGS : INTS, count);
    for (int64_t i = 0, sum = 0; i < count; i++) {
        const int64_t next = step * between(0, most);
        const int64_t value = are_wild && one_in(3) ? wild() : rising ? sum : next;
        sum += next;
        if (is_int64)
            ((int64_t *)data)[i] = value;
        else
            ((int32_t *)data)[i] = (int32_t)value;
    }
    return (tfan_rope_indices){data, is_int64, {0, 1}};
}

static void draw_rotation(tfan_rope_params *p, int64_t step) {
    tfan_rotation *r = &p->rotation;
    r->features = step * (one_in(2) ? p->dim / step : between(0, p->dim / step));
    r->first = step * between(0, (p->dim - r->features) / step);
    r->pairs = (tfan_rope_pairs)between(TFAN_ROPE_HALVES, TFAN_ROPE_ADJACENT_TO_HALVES);
    r->dtype = draw_dtype();
    r->rows = between(1, 9);
    if (one_in(3)) {
        r->positions = draw_indices(p->batch * p->length, r->rows - 1, false, 1);
        r->positions.stride[0] = p->length;
    } else if (p->batch == 1 && !one_in(3)) {
        tfan_rope_packing *packing = &r->packing;
        packing->sequences = between(1, 6), packing->ranks = (int)between(1, 3);
        packing->rank = (int)between(0, packing->ranks - 1);
        packing->start = (tfan_rope_start)between(TFAN_ROPE_RESTART, TFAN_ROPE_CONTINUE_IF_WHOLE);
        packing->offsets = draw_indices(packing->sequences + 1, 6, true, packing->ranks);
    } else {
        r->rows += p->length - 1;
    }
    if (one_in(2))
        r->angles = draw_table(p, r->features), r->scale = 1.25f;
    else
        r->cos = draw_table(p, r->features / 2), r->sin = draw_table(p, r->features / 2);
}

static tfan_heads draw_heads(role use, const tfan_rope_params *p, const tfan_rope_part *part,
                             bool in_packets) {
    tfan_heads heads;
    const extents shape = {
        4, {p->batch, p->length, part->groups, part->group_heads}, p->dim, in_packets};
    heads.data = strided(use, p->dtype, shape, heads.stride);
    return heads;
}

static tfan_vector maybe_vector(role use, int64_t count) {
    const tfan_dtype dtype = draw_dtype();
    return (tfan_vector){one_in(4) ? NULL : aligned(use, dtype, count), dtype};
}

static void draw_part(tfan_rope_params *p, int number, bool backward, bool in_packets) {
    tfan_rope_part *part = &p->parts[number];
    const bool normed = p->normed && number != TFAN_ROPE_V;
    part->groups = between(number == TFAN_ROPE_Q, 3),
    part->group_heads = between(1, one_in(4) ? 14 : 2);
    if (normed || !backward) part->x = draw_heads(INPUT, p, part, in_packets);
    if (normed) part->weight = maybe_vector(INPUT, p->dim);
    if (!backward) part->y = draw_heads(OUTPUT, p, part, in_packets);
    if (backward) part->dy = draw_heads(INPUT, p, part, in_packets);
    if (backward && !one_in(4)) part->dx = draw_heads(OUTPUT, p, part, in_packets);
    if (backward && normed) part->dweight = maybe_vector(OUTPUT, p->dim);
}

static void refuse_what_has_elements(api_call call, tfan_rope_params *p, bool backward) {
    tfan_rope_part *q = &p->parts[TFAN_ROPE_Q];
    tfan_rotation *r = &p->rotation;
    REFUSES(call, p->length, ABOVE(INT32_MAX));
    REFUSES(call, p->dim, ABOVE(TFAN_ROPE_MAX_DIM));
    REFUSES(call, q->groups, ABOVE(TFAN_ROPE_MAX_HEADS));
    REFUSES(call, (backward ? &q->dy : &q->y)->data, NULL);
    if (p->normed || !backward) REFUSES(call, q->x.data, NULL);
    if (r->features == 0) return;
    REFUSES(call, r->dtype, NOT_AN_ENUM);
    REFUSES(call, r->rows, BELOW(0));
    REFUSES(call, (r->sin.data ? &r->sin : &r->angles)->data, NULL);
    if (r->angles.data) REFUSES(call, r->scale, NAN);
    if (!r->packing.offsets.data) return;
    REFUSES(call, r->packing.sequences, OUTSIDE(1, INT32_MAX));
    REFUSES(call, r->packing.rank, one_in(2) ? -1 : r->packing.ranks);
    REFUSES(call, r->packing.start, NOT_AN_ENUM);
}

TRIAL(rope) {
    const bool in_packets = one_in(2), backward = one_in(2);
    tfan_rope_params p = {.batch = one_in(2) ? 1 : draw_size(5),
                          .length = draw_size(14),
                          .dim = in_packets ? 8 * between(1, 33) : draw_size(70),
                          .dtype = draw_dtype(),
                          .normed = one_in(2),
                          .zero_centered = one_in(2),
                          .eps = 1e-5f};
    draw_rotation(&p, in_packets ? 16 : 2);
    for (int part = 0; part < TFAN_ROPE_PARTS; part++) draw_part(&p, part, backward, in_packets);
    const api_call call = {&p, backward ? rope_bwd : rope_fwd, backward ? rope_bwd_query : NULL};
    expect_results(call);
    if (one_in(3)) {
        p.accumulation = (tfan_accumulation){true, draw_dtype()};
        expect_success(call);
        prepare_buffers(0);
        REFUSES(call, p.accumulation.rounding, NOT_AN_ENUM);
    }

    REFUSES(call, p.batch, BELOW(0));
    REFUSES(call, p.dtype, NOT_AN_ENUM);
    REFUSES(call, p.rotation.features, one_in(2) ? 1 : OUTSIDE(0, p.dim));
    REFUSES(call, p.rotation.first, one_in(2) ? 1 : OUTSIDE(0, p.dim));
    REFUSES(call, p.rotation.pairs, NOT_AN_ENUM);
    REFUSES(call, p.parts[TFAN_ROPE_K].group_heads, BELOW(0));
    REFUSES(call, p.parts[TFAN_ROPE_V].weight.data, &p);
    if (p.normed) REFUSES(call, p.eps, NOT_A_FACTOR);
    if (p.batch > 0 && p.length > 0 && p.dim > 0) refuse_what_has_elements(call, &p, backward);
}
