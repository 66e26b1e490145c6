/* RoPE: checks a call and hands it to the device's kernels. */
#include "shared/rope.h"
#include "core/scratch.h"

#include <string.h>

#include "rope/gpu/launch.h"

static const char *const PART_NAMES[] = {"q", "k", "v"};

static bool has_heads(const tfan_rope_part *part) {
    return part->groups > 0 && part->group_heads > 0;
}

static bool has_elements(const tfan_rope_params *p) {
    return p->batch > 0 && p->length > 0 && p->dim > 0 &&
           (has_heads(&p->parts[0]) || has_heads(&p->parts[1]) || has_heads(&p->parts[2]));
}

static tfan_status check_sizes(const tfan_rope_params *p) {
    const long long batch = p->batch, length = p->length, dim = p->dim;
    const long long first = p->rotation.first, features = p->rotation.features;
    REQUIRE(batch >= 0 && length >= 0 && dim >= 0, TFAN_INVALID,
            "batch, length and dim are %lld, %lld and %lld; none may be negative", batch, length,
            dim);
    REQUIRE(first >= 0 && features >= 0 && (first | features) % 2 == 0 && first <= dim &&
                features <= dim - first,
            TFAN_INVALID,
            "%lld features turn, from feature %lld; both must be even, and within a head of %lld",
            features, first, dim);
    if (!has_elements(p)) return success();
    REQUIRE(batch <= INT32_MAX / length, TFAN_INVALID,
            "there are %lld x %lld tokens; there must be fewer than 2^31", batch, length);
    REQUIRE(dim <= TFAN_ROPE_MAX_DIM, TFAN_INVALID, "the head dim is %lld; it must be at most %d",
            dim, TFAN_ROPE_MAX_DIM);
    return success();
}

static tfan_status check_part(const rope_pass *pass, int number) {
    const tfan_rope_params *p = &pass->p;
    const tfan_rope_part *part = &p->parts[number];
    const char *name = PART_NAMES[number];
    const long long groups = part->groups, members = part->group_heads;
    REQUIRE(groups >= 0 && members >= 0, TFAN_INVALID,
            "%s has %lld groups of %lld heads; neither may be negative", name, groups, members);
    REQUIRE(is_normed(p, number) || (!part->weight.data && !part->dweight.data), TFAN_INVALID,
            "%s has no norm, so its weight and dweight must be NULL", name);
    if (part->weight.data) TRY(check_dtype("weight", part->weight.dtype));
    if (part->dweight.data) TRY(check_dtype("dweight", part->dweight.dtype));
    if (!has_elements(p) || !has_heads(part)) return success();

    REQUIRE(groups <= TFAN_ROPE_MAX_HEADS / members, TFAN_INVALID,
            "%s has %lld x %lld heads; it must have at most 2^24", name, groups, members);
    REQUIRE(part->x.data || (pass->backward && !is_normed(p, number)), TFAN_INVALID,
            "%s's x must not be NULL", name);
    REQUIRE(pass->backward ? part->dy.data : part->y.data, TFAN_INVALID, "%s's %s must not be NULL",
            name, pass->backward ? "dy" : "y");
    return success();
}

static tfan_status check_packing(const tfan_rope_params *p) {
    const tfan_rope_packing *packing = &p->rotation.packing;
    REQUIRE(p->batch == 1 && !p->rotation.positions.data, TFAN_INVALID,
            "packed sequences must have a batch of 1, and no positions");
    REQUIRE(packing->sequences > 0 && packing->sequences <= INT32_MAX && p->rotation.rows > 0,
            TFAN_INVALID,
            "there are %lld sequences and %lld rows; there must be 1 to 2^31 - 1, and 1 or more",
            (long long)packing->sequences, (long long)p->rotation.rows);
    REQUIRE(packing->ranks >= 0 && packing->ranks <= 1 << 24 && packing->rank >= 0 &&
                packing->rank < max_i64(packing->ranks, 1),
            TFAN_INVALID, "rank is %d of %d; it must be one of them, and they at most 2^24",
            packing->rank, packing->ranks);
    REQUIRE((unsigned)packing->start <= TFAN_ROPE_CONTINUE_IF_WHOLE, TFAN_INVALID,
            "start is %d; it must be a tfan_rope_start", (int)packing->start);
    return success();
}

static tfan_status check_rotation(const tfan_rope_params *p) {
    const tfan_rotation *r = &p->rotation;
    REQUIRE((unsigned)r->pairs <= TFAN_ROPE_ADJACENT_TO_HALVES, TFAN_INVALID,
            "pairs is %d; it must be a tfan_rope_pairs", (int)r->pairs);
    if (r->features == 0 || !has_elements(p)) return success();
    TRY(check_dtype("the table", r->dtype));
    REQUIRE(r->rows == 0 ||
                (r->angles.data ? !r->cos.data && !r->sin.data : r->cos.data && r->sin.data),
            TFAN_INVALID, "either cos and sin must be given, or angles");
    REQUIRE(!r->angles.data || isfinite(r->scale), TFAN_INVALID, "scale is %g; it must be finite",
            r->scale);
    if (r->packing.offsets.data) return check_packing(p);
    const long long least = r->positions.data ? 0 : p->length;
    REQUIRE(r->rows >= least, TFAN_INVALID, "the table has %lld rows; it must have at least %lld",
            (long long)r->rows, least);
    return success();
}

/* These two read what only the CPU can. */
static tfan_status check_positions(const tfan_rope_params *p) {
    for (long long batch = 0; batch < p->batch; batch++) {
        for (long long token = 0; token < p->length; token++) {
            const long long row = index_at(&p->rotation.positions, batch, token);
            REQUIRE(is_row(&p->rotation, row), TFAN_INVALID,
                    "positions has %lld for token %lld of batch entry %lld; it must be one of the "
                    "table's %lld rows",
                    row, token, batch, (long long)p->rotation.rows);
        }
    }
    return success();
}

static tfan_status check_offsets(const tfan_rope_packing *packing) {
    const long long ranks = max_i64(packing->ranks, 1);
    for (long long i = 0, last = 0; i <= packing->sequences; i++) {
        const long long offset = index_at(&packing->offsets, 0, i);
        REQUIRE(offset >= last && offset <= (i > 0 ? UINT32_MAX : 0) && offset % ranks == 0,
                TFAN_INVALID,
                "offsets[%lld] is %lld; they must rise from 0 to under 2^32, in multiples of the "
                "%lld ranks",
                i, offset, ranks);
        last = offset;
    }
    return success();
}

/* A call with no elements only has sums of no terms to write. */
static tfan_status clear_dweights(const rope_pass *pass, const tfan_device *device) {
    for (int part = 0; pass->backward && part < NORMED_PARTS; part++) {
        const tfan_vector *dweight = &pass->p.parts[part].dweight;
        if (!dweight->data || pass->p.accumulation.adds) continue;
        const size_t bytes = (size_t)pass->p.dim * dtype_bytes(dweight->dtype);
        if (runs_on_gpu(device))
            TRY(rope_clear_gpu(dweight->data, bytes, device));
        else
            memset(dweight->data, 0, bytes);
    }
    return success();
}

static void find_entries(tfan_rope_table entries[2], const tfan_rotation *rotation) {
    entries[0] = rotation->cos, entries[1] = rotation->sin;
    const bool adjacent = rotation->pairs == TFAN_ROPE_ADJACENT;
    for (int side = 0; rotation->angles.data && side < 2; side++) {
        tfan_rope_table table = rotation->angles;
        const int column = pair_column(adjacent, (int)rotation->features / 2, 0, side);
        table.data = element_at(table.data, rotation->dtype, column * table.stride[2]);
        table.stride[2] *= adjacent ? 2 : 1;
        entries[side] = table;
    }
}

static tfan_status run_pass(const tfan_rope_params *p, bool backward, const tfan_device *device,
                            scratch memory) {
    TRY(check_call(p, device));
    rope_pass pass = {.p = *p, .backward = backward};
    TRY(check_dtype("x", p->dtype));
    TRY(check_sizes(p));
    if (p->normed) TRY(tfan_check_eps("eps", p->eps));
    for (int part = 0; part < TFAN_ROPE_PARTS; part++) TRY(check_part(&pass, part));
    if (p->accumulation.adds) TRY(check_dtype("rounding", p->accumulation.rounding));
    TRY(check_rotation(p));
    if (!has_elements(p)) {
        CLAIM_SCRATCH(memory, 0);
        return clear_dweights(&pass, device);
    }
    if (p->rotation.features > 0) find_entries(pass.entries, &p->rotation);
    if (runs_on_gpu(device)) return rope_gpu(&pass, device, memory);

    CLAIM_SCRATCH(memory, rope_cpu_workspace(&pass));
    const tfan_rotation *rotation = &p->rotation;
    if (rotation->features > 0 && rotation->positions.data) TRY(check_positions(p));
    if (rotation->features > 0 && rotation->packing.offsets.data)
        TRY(check_offsets(&rotation->packing));
    rope_cpu(&pass, device, memory.given.data);
    return success();
}

tfan_status tfan_rope_fwd(const tfan_rope_params *p, const tfan_device *device) {
    return run_pass(p, false, device, (scratch){0});
}

tfan_status tfan_rope_bwd_workspace(const tfan_rope_params *p, const tfan_device *device,
                                    size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    return run_pass(p, true, device, (scratch){.size_query = bytes});
}

tfan_status tfan_rope_bwd(const tfan_rope_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return run_pass(p, true, device, (scratch){.given = workspace});
}
