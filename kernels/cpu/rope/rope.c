/* RoPE on the CPU. A task takes a run of tokens, and each token's turns serve all its heads. */
#include "shared/rope.h"

#include "cpu/common/row_chunks.h"
#include "cpu/isa/clones.h"
#include "shared/norm.h"

/* Weight gradients are summed per task, then over tasks. The tasks depend on the shape alone, so
 * the result does not depend on the number of threads. */
enum { MAX_SUMMING_TASKS = 64, MAX_DIM = TFAN_ROPE_MAX_DIM };

typedef struct {
    const rope_pass *pass;
    int64_t tasks;
    double *sums; /* [tasks][NORMED_PARTS][dim], or NULL */
} rope_job;

typedef struct {
    rope_turn turns[MAX_DIM / 2];
    float gains[NORMED_PARTS][MAX_DIM];
    double *sums;
} task_state;

static void load_turns(rope_turn *turns, const rope_pass *pass, rope_token token) {
    const tfan_rotation *rotation = &pass->p.rotation;
    if (rotation->features == 0) return;
    const int64_t row = table_row(rotation, token);
    for (int pair = 0; pair < rotation->features / 2; pair++) {
        float entries[2];
        for (int i = 0; i < 2; i++) {
            const int64_t index = entry_index(&pass->entries[i], token, row, pair);
            widen(&entries[i], element_at(pass->entries[i].data, rotation->dtype, index),
                  rotation->dtype, 1);
        }
        turns[pair] = turn_of(pass, entries[0], entries[1]);
    }
}

static void load_gains(float *gains, const tfan_rope_params *p, int part) {
    const tfan_vector *weight = &p->parts[part].weight;
    if (weight->data) widen(gains, weight->data, weight->dtype, p->dim);
    for (int i = 0; i < p->dim; i++) gains[i] = head_gain(p, part, weight->data ? gains[i] : 0);
}

static void turn_pairs(float *head, const rope_pass *pass, const rope_turn *turns) {
    const int pairs = (int)pass->p.rotation.features / 2;
    const bool from = source_is_adjacent(pass), to = target_is_adjacent(pass);
    float *features = head + pass->p.rotation.first, before[MAX_DIM];
    memcpy(before, features, sizeof(float) * 2 * pairs);
    for (int pair = 0; pair < pairs; pair++) {
        const float a = before[pair_column(from, pairs, pair, 0)];
        const float b = before[pair_column(from, pairs, pair, 1)];
        for (int side = 0; side < 2; side++)
            features[pair_column(to, pairs, pair, side)] = turned(&turns[pair], side, a, b);
    }
}

/* Returns rstd. */
static float load_normalised(float *h, const tfan_rope_params *p, const void *x) {
    widen(h, x, p->dtype, p->dim);
    const float rstd = 1 / sqrtf(dot(h, h, p->dim) / (float)p->dim + p->eps);
    for (int i = 0; i < p->dim; i++) h[i] *= rstd;
    return rstd;
}

/* `g` is the gradient of the norm's result, and becomes that of x. */
static void norm_backward(float *g, const tfan_rope_params *p, const void *x, const float *gains,
                          double *sums) {
    float h[MAX_DIM];
    const float rstd = load_normalised(h, p, x);
    for (int i = 0; sums && i < p->dim; i++) sums[i] += (double)g[i] * h[i];
    for (int i = 0; i < p->dim; i++) g[i] *= gains[i];
    const float mean_gh = dot(g, h, p->dim) / (float)p->dim;
    for (int i = 0; i < p->dim; i++) g[i] = norm_gradient(g[i], h[i], rstd, 0, mean_gh);
}

static void run_head(const rope_pass *pass, const task_state *state, rope_token token,
                     rope_head head) {
    const tfan_rope_params *p = &pass->p;
    const tfan_dtype dtype = p->dtype;
    const tfan_heads *targets = target_of(pass, head.part);
    const void *source = head_start(source_of(pass, head.part), dtype, token, head);
    void *target = targets->data ? head_start(targets, dtype, token, head) : NULL;
    float values[MAX_DIM];
    if (!is_normed(p, head.part)) {
        const int64_t first = p->rotation.first, features = p->rotation.features;
        if (!target) return;
        if (head.part == TFAN_ROPE_V || features < p->dim)
            memcpy(target, source, (size_t)p->dim * dtype_bytes(dtype));
        if (head.part == TFAN_ROPE_V) return;
        widen(values + first, element_at(source, dtype, first), dtype, features);
        turn_pairs(values, pass, state->turns);
        narrow(element_at(target, dtype, first), dtype, values + first, features);
        return;
    }
    const float *gains = state->gains[head.part];
    if (pass->backward) {
        widen(values, source, dtype, p->dim);
        turn_pairs(values, pass, state->turns);
        norm_backward(values, p, head_start(&p->parts[head.part].x, dtype, token, head), gains,
                      state->sums ? state->sums + head.part * p->dim : NULL);
    } else {
        load_normalised(values, p, source);
        for (int i = 0; i < p->dim; i++) values[i] *= gains[i];
        turn_pairs(values, pass, state->turns);
    }
    if (target) narrow(target, dtype, values, p->dim);
}

static void run_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const rope_job *job = argument;
    const tfan_rope_params *p = &job->pass->p;
    task_state state = {.sums = job->sums ? job->sums + task * NORMED_PARTS * p->dim : NULL};
    if (state.sums) memset(state.sums, 0, sizeof(double) * NORMED_PARTS * p->dim);
    for (int part = 0; p->normed && part < NORMED_PARTS; part++)
        load_gains(state.gains[part], p, part);

    const int64_t tokens = p->batch * p->length;
    for (int64_t t = tokens * task / job->tasks; t < tokens * (task + 1) / job->tasks; t++) {
        const rope_token token = {(uint32_t)(t / p->length), (uint32_t)(t % p->length)};
        load_turns(state.turns, job->pass, token);
        for (int head = 0; head < all_heads(p); head++)
            run_head(job->pass, &state, token, head_at(p, head));
    }
}
TASK_CLONES(run_task)

static void add_up(const rope_job *job, int part) {
    const tfan_vector *dweight = &job->pass->p.parts[part].dweight;
    const int64_t dim = job->pass->p.dim;
    for (int i = 0; dweight->data && i < dim; i++) {
        double sum = 0;
        for (int64_t task = 0; task < job->tasks; task++)
            sum += job->sums[(task * NORMED_PARTS + part) * dim + i];
        float value = (float)sum;
        store_sums(dweight, job->pass->p.accumulation, (chunk){i, 1}, &value);
    }
}

static int64_t task_count(const rope_pass *pass) {
    const tfan_rope_params *p = &pass->p;
    const tfan_row_shape tokens = {.rows = p->batch * p->length, .cols = all_heads(p) * p->dim};
    const int64_t tasks = row_task_count(&tokens);
    return sums_weights(pass) ? min_i64(tasks, MAX_SUMMING_TASKS) : tasks;
}

size_t rope_cpu_workspace(const rope_pass *pass) {
    return sums_weights(pass) ? sizeof(double) * task_count(pass) * NORMED_PARTS * pass->p.dim : 0;
}

void rope_cpu(const rope_pass *pass, const tfan_device *device, void *workspace) {
    const rope_job job = {pass, task_count(pass), sums_weights(pass) ? workspace : NULL};
    run_row_tasks(device, job.tasks, CHOSEN_CLONE(run_task), &job);
    for (int part = 0; job.sums && part < NORMED_PARTS; part++) add_up(&job, part);
}
