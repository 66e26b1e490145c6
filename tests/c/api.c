/* Uses libturbofan.so with no torch. test_api.py runs it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "expect.h"
#include "shared/dropout.h"
#include "turbofan.h"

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

/* One head of one dimension, with all logits 0 unless a test sets more. */
static tfan_attn_params scalar_attention(float *v, float *out, float *lse, int seq_q, int seq_k) {
    static float zeros[64];
    return (tfan_attn_params){.q = {zeros, 0, 1, 0},
                              .k = {zeros, 0, 1, 0},
                              .v = {v, 0, 1, 0},
                              .out = {out, 0, 1, 0},
                              .lse = lse,
                              .batch = 1,
                              .seq_q = seq_q,
                              .seq_k = seq_k,
                              .heads = 1,
                              .kv_heads = 1,
                              .dim = 1,
                              .dim_v = 1,
                              .scale = 1};
}

/* Enough for the small calls here, and filled with NaN. */
static tfan_workspace dirty_workspace(void) {
    static _Alignas(16) char memory[1 << 20];
    return (tfan_workspace){memset(memory, 0xFF, sizeof memory), sizeof memory};
}

static tfan_status forward(const tfan_attn_params *p) {
    return tfan_attn_fwd(p, &cpu, dirty_workspace());
}

static tfan_status backward(const tfan_attn_bwd_params *p) {
    return tfan_attn_bwd(p, &cpu, dirty_workspace());
}

static void causal_attention_of_two_queries(void) {
    float v[] = {1, 3}, out[2], lse[2];
    tfan_attn_params p = scalar_attention(v, out, lse, 2, 2);
    p.causal = true;
    tfan_workspace workspace = {0};
    EXPECT(fails_with(tfan_attn_fwd(&p, &cpu, workspace), TFAN_INVALID, "workspace has 0 bytes"));
    EXPECT(tfan_attn_fwd_workspace(&p, &cpu, &workspace.bytes).code == TFAN_OK);
    workspace.data = malloc(workspace.bytes);
    EXPECT(tfan_attn_fwd(&p, &cpu, workspace).code == TFAN_OK);
    free(workspace.data);
    EXPECT(is_close(out[0], 1) && is_close(out[1], 2) && is_close(lse[1], logf(2)));

    p.reach_left = 1;
    EXPECT(forward(&p).code == TFAN_OK && out[1] == 3 && lse[1] == 0);
    p.reach_left = -1;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "left side of window_size is -2"));
}

static void attention_is_checked_without_tensors(void) {
    tfan_attn_scalars s = {.heads = 4, .kv_heads = 2, .dim = 1, .dim_v = 256, .softcap = 2.35e38};
    EXPECT(tfan_attn_check_scalars(&s).code == TFAN_OK);
    s.softcap = 2.36e38;
    EXPECT(fails_with(tfan_attn_check_scalars(&s), TFAN_INVALID, "softcap is 2.36e+38"));
    s.dropout = 1 + 1e-12;
    EXPECT(fails_with(tfan_attn_check_scalars(&s), TFAN_INVALID, "dropout_p is 1"));
    EXPECT(fails_with(tfan_attn_check_scalars(NULL), TFAN_INVALID, "NULL"));

    const int32_t length = 3;
    tfan_attn_params p = {.batch = 1, .seq_k = 3, .keys.lengths = &length};
    EXPECT(tfan_attn_check_sequences(&p).code == TFAN_OK);
    p.seq_k = 2;
    EXPECT(fails_with(tfan_attn_check_sequences(&p), TFAN_INVALID, "seqlens_k[0] is 3"));
    EXPECT(fails_with(tfan_attn_check_sequences(NULL), TFAN_INVALID, "NULL"));
}

static void fp8_attention_and_its_rounding(void) {
    float v[] = {17, 27, NAN}, out[3], lse[3], copies[3][3];
    const int32_t length = 2;
    tfan_attn_params p = scalar_attention(v, out, lse, 3, 3);
    p.keys.lengths = &length;
    p.fp8 = true;
    EXPECT(forward(&p).code == TFAN_OK && out[0] == 22);
    v[0] = 19;
    EXPECT(forward(&p).code == TFAN_OK && out[0] == 24);

    tfan_attn_tensor rounded[] = {{copies[0], 0, 1, 0}, {copies[1], 0, 1, 0}, {copies[2], 0, 1, 0}};
    memset(copies, 0xFF, sizeof copies);
    EXPECT(tfan_attn_round_fp8(&p, rounded, &cpu).code == TFAN_OK);
    EXPECT(copies[2][0] == 20 && copies[2][1] == 28 && copies[2][2] == 0 && copies[0][2] == 0);
    EXPECT(fails_with(tfan_attn_round_fp8(&p, NULL, &cpu), TFAN_INVALID, "rounded must not"));
    rounded[1].data = NULL;
    EXPECT(fails_with(tfan_attn_round_fp8(&p, rounded, &cpu), TFAN_INVALID, "rounded[1] must not"));
}

static void packed_attention_with_padding_all_around(void) {
    float v[] = {NAN, 1, 3, NAN, 7, NAN}, out[] = {9, 9, 9, 9, 9, 9}, lse[6];
    int32_t offsets[] = {1, 4, 4, 5}, lengths[] = {2, 0, 1};
    tfan_attn_params p = scalar_attention(v, out, lse, 6, 6);
    p.batch = 3;
    p.queries = p.keys = (tfan_attn_sequences){offsets, lengths};
    EXPECT(forward(&p).code == TFAN_OK);
    const float expected[] = {0, 2, 2, 0, 7, 0};
    for (int i = 0; i < 6; i++) EXPECT(out[i] == expected[i] && (lse[i] == -INFINITY) == !out[i]);

    lengths[0] = 4;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "seqlens_q[0] is 4"));
    offsets[2] = 3;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "cu_seqlens_q[2] is 3, after 4"));
    offsets[1] = 7;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "cu_seqlens_q[1] is 7"));
    size_t bytes = 0;
    EXPECT(tfan_attn_fwd_workspace(&p, &cpu, &bytes).code == TFAN_OK);
    p.bias.data = v;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "bias cannot be used with a packed batch"));
    p.keys.offsets = NULL;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "only cu_seqlens_q is given"));
}

/* Both queries weigh the two keys and the sink as 1/4, 1/2 and 1/4. */
static void gradients_of_a_shared_bias_and_a_sink(void) {
    float v[] = {4, 0}, bias[] = {0, logf(2)}, sink = 0, dout[] = {1, 1}, dlse[] = {0, 2};
    float out[2], lse[2], probs[4], dbias[] = {NAN, NAN}, dsink = NAN;
    tfan_attn_bwd_params p = {.fwd = scalar_attention(v, out, lse, 2, 2),
                              .dout = {dout, 0, 1, 0},
                              .dlse = dlse,
                              .dbias = {.data = dbias, .key_stride = 1},
                              .dsink = &dsink};
    EXPECT(fails_with(backward(&p), TFAN_INVALID, "there is no bias"));
    p.fwd.bias = (tfan_attn_matrix){.data = bias, .key_stride = 1};
    EXPECT(fails_with(backward(&p), TFAN_INVALID, "there is no sink"));
    p.fwd.sink = &sink;
    p.fwd.probs = probs;
    EXPECT(forward(&p.fwd).code == TFAN_OK && backward(&p).code == TFAN_OK);
    EXPECT(is_close(out[1], 1) && is_close(lse[1], logf(4)) && is_close(probs[3], 0.5f));
    EXPECT(is_close(dbias[0], 2) && is_close(dbias[1], 0) && is_close(dsink, 0));
    p.dlse = NULL;
    EXPECT(backward(&p).code == TFAN_OK && is_close(dbias[1], -1) && is_close(dsink, -0.5f));

    p.dbias.query_stride = 1;
    EXPECT(fails_with(backward(&p), TFAN_INVALID, "must be dense"));
    p.dbias.dtype = TFAN_BF16;
    EXPECT(fails_with(backward(&p), TFAN_INVALID_DTYPE, "dbias is bfloat16"));
}

static void dropout_follows_the_shared_rule(void) {
    enum { QUERIES = 21, KEYS = 40 };
    float v[KEYS] = {0}, out[QUERIES], lse[QUERIES], probs[QUERIES][KEYS];
    uint8_t keep[QUERIES][KEYS];
    const int64_t seed = -1234567890123;
    tfan_attn_params p = scalar_attention(v, out, lse, QUERIES, KEYS);
    p.probs = probs[0];
    p.dropout = 0.25f;
    EXPECT(fails_with(forward(&p), TFAN_INVALID, "seeds must not be NULL"));
    p.seeds = &seed;
    EXPECT(forward(&p).code == TFAN_OK);
    EXPECT(tfan_attn_dropout_mask(&p, keep[0], &cpu).code == TFAN_OK);
    for (int i = 0; i < QUERIES; i++) {
        for (int j = 0; j < KEYS; j++) {
            const bool kept = dropout_keeps(seed, DROPOUT_LEVELS / 4, i, j);
            EXPECT(keep[i][j] == kept && is_close(probs[i][j], kept ? 1 / (0.75f * KEYS) : 0));
        }
    }
    p.dropout = NAN;
    EXPECT(fails_with(tfan_attn_dropout_mask(&p, keep[0], &cpu), TFAN_INVALID, "dropout_p is nan"));
}

static void shares_and_what_peer_memory_takes(void) {
    EXPECT(tfan_share_of(7, 2, 4).first == 4 && tfan_share_of(7, 2, 4).count == 2);
    EXPECT(tfan_share_of(1, 3, 4).first == 1 && tfan_share_of(1, 3, 4).count == 0);
    EXPECT(tfan_share_of(7, 0, 0).count == 0);

    _Alignas(16) char buffer[16];
    tfan_peers peers = {.ranks = 2, .buffers = {buffer}, .max_bytes = 96, .processors = 1};
    EXPECT(fails_with(tfan_check_peers(&peers), TFAN_INVALID, "timeout is 0"));
    peers.timeout_seconds = 1;
    EXPECT(fails_with(tfan_check_peers(&peers), TFAN_INVALID, "rank 1's buffer"));
    peers.buffers[1] = buffer;
    tfan_reduce_norm_params p = {.norm = {.shape = {.rows = 3, .cols = 8}}};
    EXPECT(tfan_reduce_norm_fits(&p, &peers));
    EXPECT(fails_with(tfan_reduce_norm(&p, &peers, &cpu), TFAN_UNSUPPORTED, "only GPUs"));
    p.norm.shape = (tfan_row_shape){.rows = 4, .cols = 8};
    EXPECT(!tfan_reduce_norm_fits(&p, &peers));
    p.norm.shape = (tfan_row_shape){.rows = 1, .cols = 12};
    EXPECT(!tfan_reduce_norm_fits(&p, &peers));
    peers.ranks = TFAN_MAX_PEERS + 1;
    EXPECT(fails_with(tfan_check_peers(&peers), TFAN_INVALID, "17 ranks"));
}

static void a_ring_is_planned_and_merged(void) {
    tfan_usp_params p = {.whole = {.batch = 1, .seq_q = 16, .seq_k = 16, .causal = true},
                         .ulysses_size = 1,
                         .ring_size = 2,
                         .zigzag = true};
    tfan_usp_step step;
    EXPECT(tfan_usp_plan(&p, 1, &step).code == TFAN_OK && step.block_count == 1);
    EXPECT(step.blocks[0].queries.first == 4 && step.received.count == 8 && step.sent.count == 4);
    EXPECT(fails_with(tfan_usp_plan(&p, 2, &step), TFAN_INVALID, "number is 2"));
    p.whole.seq_k = 6;
    EXPECT(fails_with(tfan_usp_check(&p, &cpu), TFAN_INVALID, "k has 3 rows on each rank"));

    float values[] = {1, 5, 9}, lses[] = {0, 0, logf(3)}, out[3], lse[3];
    tfan_attn_merge_params merge = {.parts = {{{values, 0, 1, 0}, lses, {0, 2}, NULL},
                                              {{values + 2, 0, 1, 0}, lses + 2, {1, 1}, NULL}},
                                    .out = {out, 0, 1, 0},
                                    .lse = lse,
                                    .batch = 1,
                                    .seq = 3,
                                    .heads = 1,
                                    .dim = 1};
    EXPECT(tfan_attn_merge(&merge, &cpu).code == TFAN_OK);
    EXPECT(is_close(out[0], 1) && is_close(out[1], 8) && is_close(lse[1], logf(4)));
    EXPECT(out[2] == 0 && lse[2] == -INFINITY);
    merge.parts[1].rows.first = 3;
    EXPECT(fails_with(tfan_attn_merge(&merge, &cpu), TFAN_INVALID, "must lie within 3"));
}

int main(void) {
    rmsnorm_of_a_row();
    causal_attention_of_two_queries();
    attention_is_checked_without_tensors();
    fp8_attention_and_its_rounding();
    packed_attention_with_padding_all_around();
    gradients_of_a_shared_bias_and_a_sink();
    dropout_follows_the_shared_rule();
    shares_and_what_peer_memory_takes();
    a_ring_is_planned_and_merged();
    printf("%d failures\n", failures);
    return failures > 0;
}
