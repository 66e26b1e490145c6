/* The router on the CPU, where one thread is all of a token's lanes. */
#include "cpu/common/row_chunks.h"
#include "shared/router_balance.h"

#define TOKEN_FN static inline
#define RARE_FN static
#define ROLLED
/* There is always an item. Saying so spares compilers' warnings of arrays that are never set. */
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define EACH(i) for (int i = 0; i < (at.items > 1 ? at.items : 1); i++)
enum { TOKEN_LANES = 1, MOST_ITEMS = TFAN_ROUTE_MAX_EXPERTS };

typedef struct {
    int index, items, experts;
} token_lane;

static uint32_t largest_of_lanes(uint32_t key) { return key; }
static float sum_of_lanes(float value) { return value; }
static float exp_of(float x) { return expf(x); }
static float reciprocal_of(float x) { return 1 / x; }

static void load_items(token_lane at, float *values, const void *row, tfan_dtype dtype) {
    widen(values, row, dtype, at.experts);
}

static void store_items(token_lane at, void *row, tfan_dtype dtype, const float *values) {
    narrow(row, dtype, values, at.experts);
}

#include "shared/router_token.h"

static token_lane whole_token(const tfan_row_shape *shape) {
    return (token_lane){0, (int)shape->cols, (int)shape->cols};
}

/* ---- Forward. A part is a run of each sequence's tokens, and has its own row of sums. ---- */

enum { PART_LENGTH = 64 };

typedef struct {
    const tfan_route_fwd_params *p;
    float *partials;
} fwd_job;

static int64_t part_tokens(const tfan_route_fwd_params *p) {
    return PART_LENGTH * max_i64(p->batch.sequences, 1);
}

static int64_t part_count(const tfan_route_fwd_params *p) {
    return ceil_div(p->shape.rows, part_tokens(p));
}

static int64_t part_sums(const tfan_route_fwd_params *p) {
    return p->batch.sequences * TFAN_SUMS_WIDTH((int)p->shape.cols);
}

size_t route_fwd_cpu_workspace(const tfan_route_fwd_params *p) {
    return sizeof(float) * (size_t)(part_count(p) * part_sums(p));
}

static void fwd_part(const void *argument, int64_t part, int worker) {
    (void)worker;
    const fwd_job *job = argument;
    const tfan_route_fwd_params *p = job->p;
    const int64_t sequences = p->batch.sequences, width = TFAN_SUMS_WIDTH((int)p->shape.cols);
    float *sums = sequences ? job->partials + part * part_sums(p) : NULL;
    if (sums) memset(sums, 0, sizeof(float) * (size_t)part_sums(p));
    const int64_t end = min_i64((part + 1) * part_tokens(p), p->shape.rows);
    for (int64_t token = part * part_tokens(p); token < end; token++)
        route_token(whole_token(&p->shape), p, token,
                    sums ? sums + token % sequences * width : NULL);
}

void route_fwd_cpu(const tfan_route_fwd_params *p, const tfan_device *device, float *partials) {
    const int64_t parts = part_count(p), count = part_sums(p);
    run_row_tasks(device, parts, fwd_part, &(fwd_job){p, partials});
    for (int64_t at = 0; at < count; at++) {
        double sum = 0;
        for (int64_t part = 0; part < parts; part++) sum += partials[part * count + at];
        p->sums[at] = (float)sum;
    }
}

/* ---- The others ---- */

static void bwd_token(const void *job, int64_t token) {
    const tfan_route_bwd_params *p = job;
    differentiate_token(whole_token(&p->shape), p, token);
}

void route_bwd_cpu(const tfan_route_bwd_params *p, const tfan_device *device) {
    run_rows(device, &p->shape, bwd_token, p);
}

void balance_loss_cpu(const tfan_balance_params *p) {
    float totals[BALANCE_TOTALS] = {0};
    add_balance_totals(p, 0, 1, totals);
    finish_balance(p, 0, 1, totals);
}

static void split_token(const void *job, int64_t token) {
    const tfan_gating_factors_params *p = job;
    for (int64_t at = token * p->experts; at < (token + 1) * p->experts; at++) {
        uint16_t *parts = (uint16_t *)p->parts + 2 * at;
        float rounded;
        narrow(parts, p->dtype, p->dlogits + at, 1);
        widen(&rounded, parts, p->dtype, 1);
        narrow(parts + 1, p->dtype, &(float){p->dlogits[at] - rounded}, 1);
    }
}

void gating_factors_cpu(const tfan_gating_factors_params *p, const tfan_device *device) {
    run_rows(device, &(tfan_row_shape){.rows = p->tokens, .cols = p->experts}, split_token, p);
    for (int64_t row = 0; p->doubled && p->features > 0 && row < 2 * p->experts; row++)
        memcpy(element_at(p->doubled, p->dtype, row * p->features),
               element_at(p->weight, p->dtype, row / 2 * p->features),
               sizeof(uint16_t) * (size_t)p->features);
}
