/* Chooses a row kernel and lays its teams out over a grid. */
#include "plan.h"

enum {
    BLOCK_THREADS = 128, /* unless a team needs more */
    CLUSTER_BLOCK_THREADS = 256,
    USUAL_ELEMENTS = 32,
    QUICK_ELEMENTS = 16, /* when latency counts, and a row is too wide for one small block */
    STREAMED_ELEMENTS = 8,
    LINE_THREADS = 8,   /* that cover a 128-byte line with one packet each */
    BUSY_THREADS = 512, /* on each SM; with fewer, latency counts and not bandwidth */
    SPREAD_BLOCKS = 2,  /* on each SM, up to which few rows are spread over clusters */
    /* Blocks ask L2 for rows this far ahead. Twice as far, L2 drops some before their use. */
    PREFETCH_BYTES = 3 << 20,
    CACHED_BYTES = 20 << 20, /* a smaller matrix is likely to be in L2 already */
    /* More reads in flight than the memory serves in this time slow a persistent kernel down. */
    IN_FLIGHT_NS = 1800,
    BEST_IN_FLIGHT_NS = 1620,
};

static bool aligned_for_packets(const void *data, const int64_t *strides, int stride_count,
                                int element_bytes, tfan_dtype dtype) {
    const int64_t access = min_i64(16, (int64_t)packet_elements(dtype) * element_bytes);
    uintptr_t offsets = (uintptr_t)data;
    bool short_strides = true;
    for (int i = 0; i < stride_count; i++) {
        offsets |= (uintptr_t)strides[i] * element_bytes;
        short_strides &= (uint64_t)strides[i] <= UINT32_MAX;
    }
    return !data || (short_strides && (offsets & (access - 1)) == 0);
}

bool rows_in_packets(const tfan_rows *rows, tfan_dtype dtype) {
    return aligned_for_packets(rows->data, rows->stride, 3, dtype_bytes(rows->dtype), dtype);
}

bool mask_in_packets(const tfan_rows *mask, tfan_dtype dtype) {
    return aligned_for_packets(mask->data, mask->stride, 3, 1, dtype);
}

bool vector_in_packets(const tfan_vector *vector, tfan_dtype dtype) {
    return aligned_for_packets(vector->data, NULL, 0, dtype_bytes(vector->dtype), dtype);
}

static int ceil_log2(int64_t value) {
    int log2 = 0;
    while ((int64_t)1 << log2 < value) log2++;
    return log2;
}

static int job_count(const row_request *request) { return request->shapes[1] ? 2 : 1; }

/* Many elements for each thread keep many bytes in flight. Fewer suit narrow rows, whose teams
 * should still cover whole lines, and small tensors, which need all the threads they can get.
 * A persistent kernel gains more from more bytes in flight than it loses on half lines. */
static int wanted_elements(const row_request *request, const tfan_row_shape *shape,
                           const gpu_facts *facts) {
    const int64_t for_lines = shape->cols / (request->persistent ? LINE_THREADS / 2 : LINE_THREADS);
    /* An SM holds half as many threads of a persistent kernel. */
    const int busy = request->persistent ? BUSY_THREADS / 2 : BUSY_THREADS;
    int64_t for_latency = shape->rows * shape->cols / facts->sms / busy;
    if (!request->persistent && shape->cols > (int64_t)BLOCK_THREADS * QUICK_ELEMENTS / 2)
        for_latency = max_i64(for_latency, QUICK_ELEMENTS);
    return (int)min_i64(min_i64(for_lines, for_latency), USUAL_ELEMENTS);
}

/* Whether a device has room to spread each row over a cluster of 2^cluster_log2 small blocks. */
static bool can_spread(const row_request *request, const tfan_row_shape *shape, int cluster_log2,
                       const gpu_facts *facts) {
    return !request->persistent && 1 << cluster_log2 <= facts->max_cluster &&
           shape->rows <= SPREAD_BLOCKS * facts->sms >> cluster_log2;
}

static int team_threads_log2(int64_t cols, const row_variant *variant) {
    return ceil_log2(ceil_div(cols, variant->elements ? variant->elements : STREAMED_ELEMENTS));
}

/* Some kernels are faster with their most elements in a small team, even if up to 3/8 are idle. */
static bool is_worth_idle_elements(const row_request *request, int64_t cols, const row_variant *v) {
    const int64_t threads = 1 << team_threads_log2(cols, v);
    return request->prefers_many_elements && v->elements == USUAL_ELEMENTS &&
           threads <= BLOCK_THREADS && 8 * cols >= 5 * threads * v->elements;
}

/* The first resident kernel that has the wanted elements and fits a row in a block (few rows: in a
 * cluster of small blocks), or else the last, or else the streaming one. This passes over any that
 * only adds idle elements to a team of the same size. */
static const row_variant *choose_variant(const row_request *request, const gpu_facts *facts) {
    bool in_packets = request->in_packets;
    bool spread = true;
    int wanted = 1;
    int64_t widest = 0;
    for (int job = 0; job < job_count(request); job++) {
        const tfan_row_shape *shape = request->shapes[job];
        in_packets &=
            shape->cols % packet_elements(request->dtype) == 0 && shape->rows <= INT32_MAX;
        wanted = (int)max_i64(wanted, wanted_elements(request, shape, facts));
        spread &= can_spread(request, shape, 1, facts);
        widest = max_i64(widest, shape->cols);
    }
    const row_variant *chosen = NULL;
    for (const row_variant *v = request->variants; v->kernel; v++) {
        if (v->key != request->key) continue;
        if (v->elements == 0) {
            chosen = v;
        } else if (in_packets &&
                   widest <= (int64_t)v->elements * v->max_threads * facts->max_cluster) {
            if (!chosen || chosen->elements == 0 || is_worth_idle_elements(request, widest, v) ||
                team_threads_log2(widest, v) < team_threads_log2(widest, chosen))
                chosen = v;
            const int64_t threads =
                max_i64(v->max_threads, spread ? BLOCK_THREADS * facts->max_cluster : 0);
            if (v->elements >= wanted && widest <= v->elements * threads) break;
        }
    }
    return chosen;
}

static row_plan plan_team(const row_request *request, const tfan_row_shape *shape,
                          const row_variant *variant, const gpu_facts *facts) {
    const int threads = team_threads_log2(shape->cols, variant),
              most = ceil_log2(variant->max_threads);
    if (variant->elements == 0) return (row_plan){.team_log2 = (int)min_i64(threads, most)};

    const int small = ceil_log2(CLUSTER_BLOCK_THREADS);
    const bool large_blocks = request->persistent || (request->prefers_large_blocks &&
                                                      !can_spread(request, shape, 1, facts));
    if (threads <= (large_blocks ? most : small)) return (row_plan){.team_log2 = threads};

    /* A block waits for its team with no loads in flight. Small ones fill each other's gaps. */
    int cluster = (int)min_i64(threads - small, ceil_log2(facts->max_cluster));
    while (1 << (threads - cluster) > BLOCK_THREADS &&
           can_spread(request, shape, cluster + 1, facts))
        cluster++;
    return (row_plan){.team_log2 = threads - cluster, .cluster_log2 = cluster};
}

static bool can_be_asked_for(const tfan_rows *rows, const tfan_row_shape *shape, int block_teams) {
    return rows && (block_teams == 1 || (shape->fold[0] == 0 && rows->stride[0] == shape->cols));
}

static int64_t bytes_served_in(int64_t nanoseconds, const gpu_facts *facts) {
    return facts->bytes_per_us * nanoseconds / 1000;
}

/* A block asks L2 for the rows of teams that are about to start. A persistent team holds its next
 * rows of both operands, and asks for the rows after those as far as the memory can serve them. */
static void plan_prefetch(const row_request *request, row_launch *planned, int job,
                          const gpu_facts *facts) {
    const tfan_rows *rows = request->prefetched[job];
    const tfan_row_shape *shape = request->shapes[job];
    row_plan *plan = &planned->plan[job];
    const int block_teams = planned->launch.threads >> plan->team_log2;
    if (plan->blocks == 0 || !can_be_asked_for(rows, shape, block_teams)) return;

    const int64_t row_bytes = shape->cols * dtype_bytes(rows->dtype);
    if (!request->persistent) {
        if (shape->rows > CACHED_BYTES / row_bytes)
            plan->rows_ahead = (int)(PREFETCH_BYTES / row_bytes);
        return;
    }
    /* Warps that exchange nothing drift apart, so one cannot ask for all of them. */
    if (1 << plan->team_log2 <= facts->lanes) return;
    const bool may_ask_for_both =
        can_be_asked_for(request->also_prefetched[job], shape, block_teams);
    /* Asking for both is worth leaving out up to a sixth of the teams. */
    const int64_t fitting =
        bytes_served_in(BEST_IN_FLIGHT_NS, facts) / (4 * row_bytes * block_teams)
        << plan->cluster_log2;
    if (may_ask_for_both && runs_on_sm90(facts) && !request->reads_more &&
        job_count(request) == 1 && fitting < plan->blocks &&
        6 * fitting >= 5 * (int64_t)plan->blocks)
        planned->launch.blocks = plan->blocks = (int)fitting;
    const int64_t teams = (int64_t)(plan->blocks >> plan->cluster_log2) * block_teams;
    const int64_t rows_served = bytes_served_in(IN_FLIGHT_NS, facts) * plan->blocks /
                                planned->launch.blocks / (teams * row_bytes);
    plan->asks_for_both = rows_served >= 4 && may_ask_for_both;
    if (plan->asks_for_both || (rows_served >= 3 && !request->reads_more))
        plan->rows_ahead = (int)(2 * teams);
}

/* A block of several teams adds up their partial sums. */
static bool pools_teams(const row_request *request, const row_launch *planned, int job) {
    return request->persistent && !planned->streaming &&
           planned->launch.threads > 1 << planned->plan[job].team_log2;
}

static int shared_bytes(const row_variant *variant, const row_launch *planned, int lanes) {
    const gpu_launch *launch = &planned->launch;
    const int slots = 2 * launch->threads / lanes * launch->cluster * TEAM_MAX_VALUES;
    const int partial_table = planned->plan[0].pools_teams || planned->plan[1].pools_teams
                                  ? launch->threads * variant->elements
                                  : 0;
    return TEAM_BARRIER_BYTES + (int)(sizeof(float) * max_i64(slots, partial_table));
}

/* Gives each job enough blocks for a team on every row, but in a persistent grid no more than its
 * share of those that the device holds at once. */
static tfan_status count_blocks(const row_request *request, const tfan_device *device,
                                row_launch *planned) {
    gpu_launch *launch = &planned->launch;
    const int jobs = job_count(request);
    int64_t blocks[ROW_JOBS] = {0, 0};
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

const void *first_kernel(const row_variant *variants, int key) {
    while (variants->kernel && variants->key != key) variants++;
    return variants->kernel;
}

tfan_status plan_rows(const row_request *request, const tfan_device *device, row_launch *result) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const row_variant *variant = choose_variant(request, &facts);
    REQUIRE(variant, TFAN_UNSUPPORTED, "no GPU kernel takes these dtypes");

    *result = (row_launch){
        .launch = {.kernel = variant->kernel, .threads = BLOCK_THREADS, .cluster = 1, .pdl = true},
        .streaming = variant->elements == 0};
    gpu_launch *launch = &result->launch;
    const int jobs = job_count(request);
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
    for (int job = 0; job < jobs; job++)
        result->plan[job].pools_teams = pools_teams(request, result, job);
    launch->shared_bytes = shared_bytes(variant, result, facts.lanes);
    TRY(count_blocks(request, device, result));
    for (int job = 0; job < jobs; job++) plan_prefetch(request, result, job, &facts);
    return success();
}
