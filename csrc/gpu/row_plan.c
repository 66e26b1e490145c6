#include "row_plan.h"

enum {
    BLOCK_THREADS = 128, /* unless a team needs more */
    CLUSTER_BLOCK_THREADS = 256,
    PREFETCH_BYTES = 4 << 20,
    USUAL_ELEMENTS = 32,
    STREAMED_ELEMENTS = 8,
    LINE_THREADS = 8,   /* that cover a 128-byte line with one packet each */
    BUSY_THREADS = 256, /* on each processor; with fewer, latency counts and not bandwidth */
};

static bool aligned_for_packets(const void *data, const int64_t *strides, int stride_count,
                                int element_bytes, tfan_dtype activations) {
    const int64_t access = min_i64(16, (int64_t)packet_elements(activations) * element_bytes);
    uintptr_t offsets = (uintptr_t)data;
    for (int i = 0; i < stride_count; i++) offsets |= (uintptr_t)strides[i] * element_bytes;
    return !data || (offsets & (access - 1)) == 0;
}

bool rows_in_packets(const tfan_rows *rows, tfan_dtype activations) {
    return aligned_for_packets(rows->data, rows->stride, 3, dtype_bytes(rows->dtype), activations);
}

bool mask_in_packets(const tfan_rows *mask, tfan_dtype activations) {
    return aligned_for_packets(mask->data, mask->stride, 3, 1, activations);
}

bool vector_in_packets(const tfan_vector *vector, tfan_dtype activations) {
    return aligned_for_packets(vector->data, NULL, 0, dtype_bytes(vector->dtype), activations);
}

static int ceil_log2(int64_t value) {
    int log2 = 0;
    while ((int64_t)1 << log2 < value) log2++;
    return log2;
}

static bool serves(const row_variant *variant, row_kind kind) {
    return variant->kind.dtype == kind.dtype && variant->kind.sum_dtype == kind.sum_dtype &&
           variant->kind.subtract_mean == kind.subtract_mean &&
           (variant->elements == 0 || variant->kind.weight_dtype == kind.weight_dtype);
}

/* Many elements for each thread keep many bytes in flight. Fewer suit narrow rows, whose teams
 * should still cover whole lines, and small tensors, which need all the threads they can get.
 * RMSNorm's backward gains more from more bytes in flight than it loses on half lines. */
static int wanted_elements(const row_request *request, const tfan_row_shape *shape,
                           const gpu_facts *facts) {
    const bool half_lines = request->persistent && !request->kind.subtract_mean;
    const int64_t for_lines = shape->cols / (half_lines ? LINE_THREADS / 2 : LINE_THREADS);
    const int64_t for_latency = shape->rows * shape->cols / facts->processors / BUSY_THREADS;
    return (int)min_i64(min_i64(for_lines, for_latency), USUAL_ELEMENTS);
}

static int team_threads_log2(int64_t cols, const row_variant *variant) {
    return ceil_log2(ceil_div(cols, variant->elements ? variant->elements : STREAMED_ELEMENTS));
}

/* Tables list a kind's streaming kernel and then its resident ones in rising order. This takes the
 * first resident one that has the wanted elements and fits a row in a block, or else the last, but
 * passes over any that only adds idle elements to a team of the same size. */
static const row_variant *choose_variant(const row_request *request, const gpu_facts *facts) {
    bool in_packets = request->in_packets;
    int wanted = 1;
    int64_t widest = 0;
    for (int job = 0; job < 2 && request->shapes[job]; job++) {
        const tfan_row_shape *shape = request->shapes[job];
        in_packets &= shape->cols % packet_elements(request->kind.dtype) == 0;
        wanted = (int)max_i64(wanted, wanted_elements(request, shape, facts));
        widest = max_i64(widest, shape->cols);
    }
    const row_variant *chosen = NULL;
    for (const row_variant *v = request->variants; v->kernel; v++) {
        if (!serves(v, request->kind)) continue;
        if (v->elements == 0) {
            chosen = v;
        } else if (in_packets &&
                   widest <= (int64_t)v->elements * v->max_threads * facts->max_cluster) {
            if (!chosen || chosen->elements == 0 ||
                team_threads_log2(widest, v) < team_threads_log2(widest, chosen))
                chosen = v;
            if (v->elements >= wanted && widest <= (int64_t)v->elements * v->max_threads) break;
        }
    }
    return chosen;
}

static row_plan plan_team(const row_request *request, const tfan_row_shape *shape,
                          const row_variant *variant, const gpu_facts *facts) {
    const int threads = team_threads_log2(shape->cols, variant),
              most = ceil_log2(variant->max_threads);
    if (threads <= most || variant->elements == 0)
        return (row_plan){.team_log2 = (int)min_i64(threads, most)};

    /* The blocks of a cluster wait for each other with no loads in flight. Small blocks let others
     * fill those gaps, and so does asking L2 for later rows. */
    const int cluster =
        (int)min_i64(threads - ceil_log2(CLUSTER_BLOCK_THREADS), ceil_log2(facts->max_cluster));
    const int64_t row_bytes = shape->cols * dtype_bytes(request->kind.dtype);
    return (row_plan){.team_log2 = threads - cluster,
                      .cluster_log2 = cluster,
                      .rows_ahead =
                          request->reads_one_matrix ? (int)(PREFETCH_BYTES / row_bytes) : 0};
}

static int shared_bytes(const row_request *request, const row_launch *planned, int lanes) {
    const gpu_launch *launch = &planned->launch;
    const int slots = 2 * launch->threads / lanes * launch->cluster * TEAM_MAX_VALUES;
    const int partial_table = request->persistent ? launch->threads * MAX_PACKET : 0;
    return TEAM_BARRIER_BYTES + (int)(sizeof(float) * max_i64(slots, partial_table));
}

/* Gives each job enough blocks for a team on every row, but in a persistent grid no more than its
 * share of those that the device holds at once. */
static tfan_status count_blocks(const row_request *request, const tfan_device *device, int jobs,
                                row_launch *planned) {
    gpu_launch *launch = &planned->launch;
    int64_t blocks[2] = {0, 0};
    for (int job = 0; job < jobs; job++) {
        const tfan_row_shape *shape = request->shapes[job];
        const row_plan *plan = &planned->plan[job];
        const int64_t groups =
            shape->cols ? ceil_div(shape->rows, launch->threads >> plan->team_log2) : 0;
        blocks[job] = round_up(groups << plan->cluster_log2, launch->cluster);
    }
    const int64_t wanted = blocks[0] + blocks[1];
    int resident = 0;
    if (request->persistent) TRY(gpu_resident_blocks(launch, device, &resident));
    for (int job = 0; job < jobs; job++) {
        if (request->persistent && wanted > resident && blocks[job] > 0) {
            const int64_t share = (int64_t)((double)blocks[job] / (double)wanted * resident);
            blocks[job] = max_i64(share / launch->cluster, 1) * launch->cluster;
        }
        planned->plan[job].blocks = (int)min_i64(blocks[job], INT32_MAX);
        launch->blocks += blocks[job];
    }
    return success();
}

tfan_status plan_rows(const row_request *request, const tfan_device *device, row_launch *result) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const row_variant *variant = choose_variant(request, &facts);
    REQUIRE(variant, TFAN_UNSUPPORTED, "no GPU kernel takes these dtypes");

    *result = (row_launch){.launch = {.kernel = variant->kernel,
                                      .threads = BLOCK_THREADS,
                                      .cluster = 1,
                                      .starts_early = true},
                           .streaming = variant->elements == 0};
    gpu_launch *launch = &result->launch;
    const int jobs = request->shapes[1] ? 2 : 1;
    for (int job = 0; job < jobs; job++) {
        result->plan[job] = plan_team(request, request->shapes[job], variant, &facts);
        launch->threads = (int)max_i64(launch->threads, 1 << result->plan[job].team_log2);
        launch->cluster = (int)max_i64(launch->cluster, 1 << result->plan[job].cluster_log2);
    }
    /* A team that spans blocks has all of each, and the whole cluster. */
    for (int job = 0; job < jobs; job++) {
        if (result->plan[job].cluster_log2 == 0) continue;
        result->plan[job].team_log2 = ceil_log2(launch->threads);
        result->plan[job].cluster_log2 = ceil_log2(launch->cluster);
    }
    launch->shared_bytes = shared_bytes(request, result, facts.lanes);
    return count_blocks(request, device, jobs, result);
}
