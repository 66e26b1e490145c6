/* Plans the kernels over peer memory. Every choice depends only on what all ranks share. */
#include "launch.h"

#include "core/gpu/runtime.h"
#include "gpu/collective/kernels.h"

enum {
    GATHER = -1, /* in a signature, beside the tfan_reductions */
    /* About what a link carries in the time that a second shot waits. An estimate: it has not been
     * timed between GPUs. */
    BYTES_WORTH_A_SHOT = 5 << 18,
};

typedef struct {
    const collective_variant *variants;
    tfan_dtype dtype, sum_dtype;
    int64_t rows, cols;
    int kind, shots;
} exchange_request;

static uint32_t signature_of(const exchange_request *r, int64_t blocks) {
    const int64_t facts[] = {r->rows, r->cols, r->dtype, r->sum_dtype, r->kind, r->shots, blocks};
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++)
        hash = (hash ^ (hash >> 32) ^ (uint64_t)facts[i]) * 0x9E3779B97F4A7C15u;
    return (uint32_t)(hash >> (64 - SIGNATURE_BITS));
}

/* The grid is what the agreed SMs hold at once, even if this rank's stream has fewer. An
 * SM holds PEER_MAX_THREADS threads, by the kernels' launch bounds. */
static tfan_status run_exchange(const exchange_request *r, const tfan_peers *peers,
                                const tfan_device *device, exchange_plan *plan, const void *args) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    REQUIRE(peers->processors <= facts.all_sms, TFAN_INVALID, "processors is %d; this GPU has %d",
            peers->processors, facts.all_sms);
    const collective_variant *variant = r->variants;
    while (variant->kernel && (variant->dtype != r->dtype || variant->sum_dtype != r->sum_dtype))
        variant++;
    REQUIRE(variant->kernel, TFAN_UNSUPPORTED, "no kernel over peer memory takes %s with %s",
            dtype_name(r->dtype), dtype_name(r->sum_dtype));

    const int threads = (int)round_up(ceil_div(r->cols, PEER_PACKETS * PEER_PACKET), facts.lanes);
    const int64_t resident = (int64_t)peers->processors * (PEER_MAX_THREADS / threads);
    const int64_t blocks = min_i64(r->rows, min_i64(resident, PEER_MAX_BLOCKS));

    *plan = (exchange_plan){.rank = peers->rank,
                            .ranks = peers->ranks,
                            .shots = r->shots,
                            .rows = (int)r->rows,
                            .signature = signature_of(r, blocks),
                            .timeout_ns = (uint64_t)(peers->timeout_seconds * 1e9),
                            .inbox_bytes = inbox_bytes(peers->max_bytes)};
    for (int rank = 0; rank < peers->ranks; rank++) {
        plan->buffers[rank] = peers->buffers[rank];
        plan->first_row[rank] = (int)tfan_share_of(r->rows, rank, peers->ranks).first;
    }
    plan->first_row[peers->ranks] = (int)r->rows;
    const gpu_launch launch = {
        .kernel = variant->kernel, .args = args, .blocks = blocks, .threads = threads, .pdl = true};
    return gpu_run(&launch, device);
}

/* A column of scales is as long as the padded copy, whose padding the kernels leave alone. */
static tfan_quantized_tensor as_tensor(const tfan_block_fp8 *result, int64_t cols) {
    return (tfan_quantized_tensor){
        .format = result->format,
        .scaling = TFAN_PER_BLOCK,
        .plain = {result->data, result->scales, result->scale_stride, cols, false},
        .gemm_scales = true};
}

/* Whether an all-reduce is better off sending every row to every rank, and has the room. */
static bool takes_one_shot(const tfan_reduce_norm_params *p, const tfan_peers *peers) {
    const int64_t elements = p->norm.shape.rows * p->norm.shape.cols, ranks = peers->ranks;
    const int64_t x_bytes = elements * dtype_bytes(p->x.dtype);
    const int64_t residual_bytes =
        p->reduction == TFAN_SCATTERED_RESIDUAL ? elements * dtype_bytes(p->sum.dtype) : 0;
    const int64_t sent_in_one = (ranks - 1) * (x_bytes + residual_bytes / ranks);
    const int64_t sent_in_two = 2 * (ranks - 1) * x_bytes / ranks;
    return sent_in_one - sent_in_two <= BYTES_WORTH_A_SHOT &&
           ranks * x_bytes + residual_bytes <= inbox_bytes(peers->max_bytes);
}

tfan_status reduce_norm_gpu(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                            const tfan_device *device) {
    const bool all_reduces = p->reduction != TFAN_REDUCE_SCATTER;
    reduce_norm_args args = {.p = *p,
                             .sends_all_rows = all_reduces && takes_one_shot(p, peers),
                             .quantized = as_tensor(&p->quantized_y, p->norm.shape.cols)};
    const exchange_request request = {.variants = reduce_norm_variants,
                                      .dtype = p->x.dtype,
                                      .sum_dtype = p->sum.dtype,
                                      .rows = p->norm.shape.rows,
                                      .cols = p->norm.shape.cols,
                                      .kind = (int)p->reduction,
                                      .shots = all_reduces && !args.sends_all_rows ? 2 : 1};
    return run_exchange(&request, peers, device, &args.plan, &args);
}

tfan_status gather_norm_gpu(const tfan_gather_norm_params *p, const tfan_peers *peers,
                            const tfan_device *device) {
    gather_norm_args args = {.p = *p,
                             .quantized = as_tensor(&p->quantized_q, p->q_norm.shape.cols)};
    const exchange_request request = {.variants = gather_norm_variants,
                                      .dtype = p->x.dtype,
                                      .sum_dtype = p->x.dtype,
                                      .rows = p->rows,
                                      .cols = p->cols,
                                      .kind = GATHER,
                                      .shots = 1};
    return run_exchange(&request, peers, device, &args.plan, &args);
}
