/* Chooses RoPE's kernel, lays its teams out, and adds up the blocks' weight gradients. */
#include "launch.h"

#include "gpu/rope/kernels.h"
#include "rows/gpu/plan.h"

enum {
    /* Shared memory for a tile's turns, unless one team's alone take more, and for the sums. */
    TILE_PAIRS = 512,
    BLOCK_SUMS = TFAN_ROPE_MAX_DIM,
    /* Of staged items. Fewer blocks of the norm's backward share an SM. */
    TILE_BYTES = 16 << 10,
    BACKWARD_TILE_BYTES = 24 << 10,
    LEAST_BLOCKS = 4,  /* for each SM, before a block takes more items */
    PACKET_LANES = 32, /* the most in a packet kernel's team */
};

static bool heads_in_packets(const tfan_heads *heads, int packet) {
    const int64_t *stride = heads->stride;
    return aligned_16(heads->data) && (stride[0] | stride[1] | stride[2] | stride[3]) % packet == 0;
}

static bool in_packets(const rope_pass *pass) {
    const tfan_rope_params *p = &pass->p;
    const int packet = packet_elements(p->dtype), share = 2 * packet;
    bool suits = p->dim % packet == 0 && ceil_div(p->dim, share) <= PACKET_LANES &&
                 (p->rotation.first | p->rotation.features) % share == 0 &&
                 !(p->normed && p->rotation.pairs == TFAN_ROPE_ADJACENT_TO_HALVES);
    for (int part = 0; part < TFAN_ROPE_PARTS; part++) {
        suits = suits && heads_in_packets(source_of(pass, part), packet) &&
                heads_in_packets(target_of(pass, part), packet) &&
                heads_in_packets(&p->parts[part].x, packet) &&
                aligned_16(p->parts[part].weight.data);
    }
    return suits;
}

static rope_kind kind_of(const rope_pass *pass) {
    return !pass->p.normed ? ROPE_PLAIN : pass->backward ? ROPE_NORM_BWD : ROPE_NORM_FWD;
}

/* A team has a lane for each element of a head, or each two packets, up to a warp. */
static void plan_block(rope_args *args, gpu_launch *launch, const gpu_facts *facts, bool packets) {
    const tfan_rope_params *p = &args->pass.p;
    const rope_kind kind = kind_of(&args->pass);
    const int share = packets ? 2 * packet_elements(p->dtype) : 1;
    const int dim = (int)p->dim, heads = all_heads(p), pairs = (int)p->rotation.features / 2;
    while (share << args->team_log2 < dim && 1 << args->team_log2 < facts->lanes) args->team_log2++;
    const int teams = (int)min_i64(ROPE_THREADS >> args->team_log2, BLOCK_SUMS / dim);
    const int most_tokens = (int)min_i64(max_i64(TILE_PAIRS / max_i64(pairs, 1), 1), ROPE_THREADS);
    args->head_blocks = (int)ceil_div(heads, teams);
    /* A norm is short of instruction slots, which idle teams take too. So a block has half as many
     * heads of two tokens, if two tokens then need fewer blocks. */
    if (kind != ROPE_PLAIN && heads > teams && teams > 1 && most_tokens > 1 &&
        ceil_div(heads, teams / 2) < 2 * (int64_t)args->head_blocks)
        args->head_blocks = (int)ceil_div(heads, teams / 2);
    args->block_heads = (int)ceil_div(heads, args->head_blocks);
    args->block_tokens = (int)min_i64(teams / args->block_heads, most_tokens);

    const int used = args->block_heads * args->block_tokens;
    const int item_bytes = packets ? ROPE_THREADS * ROPE_PACKETS(kind) * 16 : 0;
    const int tile_bytes = kind == ROPE_NORM_BWD ? BACKWARD_TILE_BYTES : TILE_BYTES;
    /* Few tokens are spread over the SMs. */
    const int64_t rounds = ceil_div(args->line_tokens, args->block_tokens);
    const int64_t spread =
        rounds * args->lines * args->head_blocks / ((int64_t)LEAST_BLOCKS * facts->sms);
    const int64_t fitting =
        min_i64(packets ? tile_bytes / item_bytes : 1, most_tokens / args->block_tokens);
    args->items = (int)max_i64(min_i64(min_i64(rounds, spread), fitting), 1);
    args->tiles = args->lines * (uint32_t)ceil_div(rounds, args->items);
    args->turn_slots = args->items * args->block_tokens * turn_slot(pairs);

    const int sums_bytes = kind == ROPE_NORM_BWD ? used * dim * (int)sizeof(float) : 0;
    args->token_threads = ROPE_THREADS / (args->items * args->block_tokens);
    launch->shared_bytes = (int)sizeof(rope_turn) * args->turn_slots +
                           (int)max_i64((int64_t)args->items * item_bytes, sums_bytes);
}

static tfan_status run_and_sum(rope_args *args, const gpu_launch *launch, const tfan_device *device,
                               scratch memory) {
    const int dim = (int)args->pass.p.dim;
    partial_sum_args sums = {0};
    scratch_divider divider = {.memory = memory.given.data};
    for (int part = 0; args->pass.backward && part < NORMED_PARTS; part++) {
        const tfan_vector dweight = args->pass.p.parts[part].dweight;
        if (!dweight.data) continue;
        args->partials[part] = take_scratch(&divider, (int64_t)sizeof(float) * launch->blocks *
                                                          partial_row_stride(dim));
        sums.sums[part] = (partial_sum){.result = dweight,
                                        .partials = args->partials[part],
                                        .rows = (int)launch->blocks,
                                        .cols = dim,
                                        .accumulation = args->pass.p.accumulation};
    }
    CLAIM_SCRATCH(memory, divider.used);
    TRY(gpu_run(launch, device));
    return add_up_partials(sums, device);
}

tfan_status rope_gpu(const rope_pass *pass, const tfan_device *device, scratch memory) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const tfan_rope_params *p = &pass->p;
    const rope_kind kind = kind_of(pass);
    const bool packets = in_packets(pass);
    rope_args args = {.pass = *pass,
                      .along_batch = p->batch > p->length,
                      .lines = (uint32_t)min_i64(p->batch, p->length),
                      .line_tokens = (uint32_t)max_i64(p->batch, p->length)};
    gpu_launch launch = {.kernel =
                             packets ? rope_packet_kernels[p->dtype][kind] : rope_element_kernel,
                         .args = &args,
                         .threads = ROPE_THREADS,
                         .pdl = true};
    plan_block(&args, &launch, &facts, packets);

    int64_t at_once = args.tiles;
    if (!packets || kind == ROPE_NORM_BWD) {
        int resident = LEAST_BLOCKS * facts.sms;
        if (packets) TRY(gpu_resident_blocks(&launch, device, &resident));
        at_once = min_i64(at_once, max_i64(resident / args.head_blocks, 1));
    }
    launch.blocks = at_once * args.head_blocks;
    return run_and_sum(&args, &launch, device, memory);
}

tfan_status rope_clear_gpu(void *data, size_t bytes, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    return gpu_zero(data, bytes, device);
}
