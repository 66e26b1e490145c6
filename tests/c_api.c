/* Uses libturbofan.so with no torch, and checks the attention tile schedule. test_c_api.py runs it.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpu/attention/sm90/schedule.h"
#include "turbofan.h"

static int failures;

static void expect(bool holds, const char *what, int line) {
    if (holds) return;
    printf("line %d: %s\n", line, what);
    failures++;
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)

static bool is_close(float actual, float expected) { return fabsf(actual - expected) < 1e-6f; }

static bool fails_with(tfan_status status, tfan_code code, const char *words) {
    return status.code == code && strstr(status.why, words);
}

static const tfan_device cpu = {0};

static void rmsnorm_of_a_row(void) {
    float x[] = {1.5f, 0, 0, 0}, weight[] = {3, 1, 1, 1}, y[4];
    tfan_norm_fwd_params p = {.norm = {.shape = {.rows = 1, .cols = 4}, .weight = {.data = weight}},
                              .x = {.data = x},
                              .y = {.data = y}};
    EXPECT(tfan_norm_fwd(&p, 1, &cpu).code == TFAN_OK);
    EXPECT(is_close(y[0], 6) && y[3] == 0);

    EXPECT(fails_with(tfan_norm_fwd(&p, 3, &cpu), TFAN_INVALID, "count is 3"));
    EXPECT(fails_with(tfan_norm_fwd(NULL, 1, &cpu), TFAN_INVALID, "NULL"));
    p.bias.data = weight;
    EXPECT(fails_with(tfan_norm_fwd(&p, 1, &cpu), TFAN_UNSUPPORTED, "RMSNorm takes no bias"));
    p.y.dtype = TFAN_F16;
    EXPECT(fails_with(tfan_norm_fwd(&p, 1, &cpu), TFAN_INVALID_DTYPE, "y is float16"));
}

static void causal_attention_of_two_queries(void) {
    float q[] = {0, 0}, k[] = {1, 1}, v[] = {1, 3}, out[2], lse[2];
    const tfan_attn_params p = {.q = {q, 0, 1, 0},
                                .k = {k, 0, 1, 0},
                                .v = {v, 0, 1, 0},
                                .out = {out, 0, 1, 0},
                                .lse = lse,
                                .batch = 1,
                                .seq_q = 2,
                                .seq_k = 2,
                                .heads = 1,
                                .kv_heads = 1,
                                .dim = 1,
                                .dim_v = 1,
                                .scale = 1,
                                .causal = true};
    tfan_workspace workspace = {0};
    EXPECT(fails_with(tfan_attn_fwd(&p, &cpu, workspace), TFAN_INVALID, "workspace has 0 bytes"));
    EXPECT(tfan_attn_fwd_workspace(&p, &cpu, &workspace.bytes).code == TFAN_OK);
    workspace.data = malloc(workspace.bytes);
    EXPECT(tfan_attn_fwd(&p, &cpu, workspace).code == TFAN_OK);
    EXPECT(is_close(out[0], 1) && is_close(out[1], 2) && is_close(lse[1], logf(2)));
    free(workspace.data);
}

enum { MOST_HEADS = 300, MOST_TILES = 70 };

static bool schedule_visits_each_tile_once(int heads, int tiles, bool uneven, int blocks) {
    static int visits[MOST_HEADS][MOST_TILES];
    memset(visits, 0, sizeof visits);
    const tile_schedule schedule = plan_schedule(heads, tiles, uneven, blocks);
    int total = 0;
    for (int unit = 0; unit < schedule.units; unit++) {
        int second_rank = 0;
        const scheduled_tile tile = first_tile_of_unit(&schedule, unit, &second_rank);
        if (tile.head >= heads || tile.rank >= tiles || second_rank >= tiles) return false;
        if (visits[tile.head][tile.rank]++ > 0) return false;
        if (second_rank >= 0 && visits[tile.head][second_rank]++ > 0) return false;
        total += second_rank >= 0 ? 2 : 1;
    }
    return total == heads * tiles;
}

int main(void) {
    rmsnorm_of_a_row();
    causal_attention_of_two_queries();
    for (int heads = 0; heads <= MOST_HEADS; heads += 1 + heads / 4) {
        for (int tiles = 0; tiles <= MOST_TILES; tiles++) {
            EXPECT(schedule_visits_each_tile_once(heads, tiles, false, 132));
            EXPECT(schedule_visits_each_tile_once(heads, tiles, true, 132));
            EXPECT(schedule_visits_each_tile_once(heads, tiles, true, 7));
        }
    }
    printf("%d failures\n", failures);
    return failures > 0;
}
