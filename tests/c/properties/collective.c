/* The host's side of the fused collectives. Their kernels need other ranks, and a GPU. */
#include "harness.h"

static void check_shares(int64_t rows, int ranks) {
    int64_t next = 0;
    for (int rank = -1; rank <= ranks; rank++) {
        const tfan_range share = tfan_share_of(rows, rank, ranks);
        EXPECT(share.count == 0 || (share.count > 0 && share.first == next));
        next += share.count;
    }
    EXPECT(next == (ranks > 0 && rows > 0 ? rows : 0));
}

TRIAL(collective) {
    check_shares(one_in(2) ? wild() : draw_size(99), (int)between(-1, 20));

    tfan_peers peers = {.ranks = (int)between(2, TFAN_MAX_PEERS),
                        .max_bytes = between(1, 1 << 20),
                        .processors = 1,
                        .timeout_seconds = 1};
    for (int rank = 0; rank < peers.ranks; rank++) peers.buffers[rank] = aligned(INPUT, BYTES, 16);
    EXPECT(tfan_check_peers(&peers).code == TFAN_OK);
    tfan_peers bad[] = {peers, peers, peers, peers, peers, peers};
    bad[0].ranks = ONE_OF(int, 1, TFAN_MAX_PEERS + 1, INT32_MIN);
    bad[1].rank = ONE_OF(int, -1, peers.ranks);
    bad[2].max_bytes = OUTSIDE(1, 1ll << 34);
    bad[3].processors = ONE_OF(int, 0, INT32_MIN);
    bad[4].timeout_seconds = NOT_A_FACTOR;
    char *misaligned = (char *)aligned(INPUT, BYTES, 16) + 8;
    bad[5].buffers[between(0, peers.ranks - 1)] = one_in(2) ? NULL : misaligned;
    for (int i = 0; i < COUNT_OF(bad); i++) EXPECT(tfan_check_peers(&bad[i]).code == TFAN_INVALID);

    EXPECT(tfan_check_reduction(TFAN_REDUCE_SCATTER, one_in(2), false).code == TFAN_OK);
    EXPECT(tfan_check_reduction(TFAN_REDUCE_SCATTER, one_in(2), true).code == TFAN_INVALID);
    EXPECT(tfan_check_reduction(between(0, 1), false, one_in(2)).code == TFAN_OK);
    EXPECT(tfan_check_reduction(between(0, 1), true, one_in(2)).code == TFAN_INVALID);
    EXPECT(tfan_check_reduction(OUTSIDE(0, 2), false, false).code == TFAN_INVALID);

    tfan_reduce_norm_params reduce = {.x.dtype = draw_dtype()};
    tfan_gather_norm_params gather = {.rows = draw_size(99), .cols = 8 * draw_size(2100)};
    SCRAMBLE(&gather.rows, &gather.cols, &gather.q_norm.shape.cols, &peers.max_bytes);
    reduce.norm.shape = (tfan_row_shape){gather.rows, gather.cols, {0, 0}};
    gather.x = reduce.x;
    const double bytes = (double)gather.rows * (double)gather.cols * dtype_bytes(gather.x.dtype);
    if (tfan_reduce_norm_fits(&reduce, &peers) || tfan_gather_norm_fits(&gather, &peers))
        EXPECT(bytes >= 0 && bytes <= (double)peers.max_bytes && gather.cols <= 16384);
    size_t buffer_bytes = 0;
    if (tfan_peer_buffer_bytes(peers.max_bytes, &buffer_bytes).code == TFAN_OK)
        EXPECT(buffer_bytes > 2 * (size_t)peers.max_bytes);

    const tfan_device device = draw_device();
    EXPECT(tfan_reduce_norm(&reduce, one_in(4) ? NULL : &peers, &device).code != TFAN_OK);
    EXPECT(tfan_gather_norm(&gather, one_in(4) ? NULL : &peers, &device).code != TFAN_OK);
}
