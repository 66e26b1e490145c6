/* The protocol between ranks. kernels.h has the layout.
 *
 * Data are visible when their flag is: the senders' stores, the block's barrier, a release at
 * system scope, the receiver's acquire and its block's barrier form one chain of causality.
 *
 * Shot n uses inbox n % 2, so a sender must know that the receiver has read all of shot n - 2, with
 * all of its blocks, since the two shots may lay rows out differently. A flag of shot n - 1 says
 * so:
 *   - If n - 1 belongs to a later call than n - 2, any one flag does, because a kernel touches no
 *     memory before the one ahead of it has ended. The sender's block has seen such a flag, or a
 *     block of the sender's previous kernel has.
 *   - Otherwise n - 2 and n - 1 are the sender's previous call, which saw the flags of all the
 *     receiver's blocks, and each of those had read its part of n - 2 before it raised its flag. */
#pragma once

#include "gpu/ptx/memory.cuh"
#include "gpu/ptx/system_scope.cuh"
#include "kernels.h"

/* Blocks are numbered as they start. The lowest one that some rank has not finished is then running
 * or done on every rank, however few of them a GPU holds at once. begin_exchange sets it. */
DEVICE_FN unsigned &block_number() {
    __shared__ unsigned number;
    return number;
}

/* The number of the call's first shot. Every thread calls this, once, before it touches memory. */
DEVICE_FN uint64_t begin_exchange(const exchange_plan &plan) {
    __shared__ uint64_t first_shot;
    pdl_wait();
    if (threadIdx.x == 0) {
        unsigned long long *clock = &plan.buffers[plan.rank]->clock;
        const unsigned long long seen = atomicAdd(clock, 1ull);
        if (seen % CLOCK_TICK == gridDim.x - 1)
            atomicAdd(clock, (unsigned long long)(plan.shots * CLOCK_TICK - gridDim.x));
        first_shot = seen / CLOCK_TICK;
        block_number() = (unsigned)(seen % CLOCK_TICK);
    }
    __syncthreads();
    return first_shot;
}

DEVICE_FN char *inbox_of(const exchange_plan &plan, int rank, uint64_t shot) {
    return (char *)(plan.buffers[rank] + 1) + (shot % 2 ? plan.inbox_bytes : 0);
}

/* Each rank starts at a different neighbour, which spreads the traffic over the links. */
DEVICE_FN int rank_after(const exchange_plan &plan, int steps) {
    const int rank = plan.rank + steps;
    return rank < plan.ranks ? rank : rank - plan.ranks;
}

/* Block 0 speaks for the kernel. The others allow it a second, and speak only if it has gone on. */
DEVICE_FN void wait_for_flag(const exchange_plan &plan, int peer, const uint64_t *flag,
                             uint64_t shot) {
    const uint64_t start = nanoseconds(),
                   patience = plan.timeout_ns + (block_number() ? 1 << 30 : 0);
    while (load_relaxed(flag) >> SIGNATURE_BITS <= shot) {
        if ((int64_t)(nanoseconds() - start) < (int64_t)patience) continue;
        printf("turbofan: rank %d of %d timed out waiting for rank %d in a fused collective\n",
               plan.rank, plan.ranks, peer);
        stop_kernel();
    }
}

/* Says that this block has sent its rows of the shot, and waits until its peers have. */
DEVICE_FN void finish_shot(const exchange_plan &plan, uint64_t shot) {
    static_assert((int)TFAN_MAX_PEERS <= (int)LANES, "a lane of the first warp serves each peer");
    const int peer = (int)threadIdx.x;
    __syncthreads();
    if (peer < plan.ranks && peer != plan.rank) {
        const uint64_t sent = (shot + 1) << SIGNATURE_BITS | plan.signature;
        const uint64_t *flag = &plan.buffers[plan.rank]->flags[block_number()][peer];
        store_release(&plan.buffers[peer]->flags[block_number()][plan.rank], sent);
        wait_for_flag(plan, peer, flag, shot);
        /* A peer that is a shot ahead has compared the signatures itself. */
        const uint64_t received = load_acquire(flag);
        if (received != sent && received >> SIGNATURE_BITS == shot + 1 && block_number() == 0) {
            printf("turbofan: ranks %d and %d are in fused collectives of different kinds, shapes "
                   "or dtypes\n",
                   plan.rank, peer);
            stop_kernel();
        }
    }
    __syncthreads();
}

/* Rows from `begin` up to `end`. */
typedef struct {
    int begin, end;
} row_span;

DEVICE_FN row_span share_of(const exchange_plan &plan, int rank) {
    return {plan.first_row[rank], plan.first_row[rank + 1]};
}

DEVICE_FN row_span all_rows(const exchange_plan &plan) { return {0, plan.rows}; }

DEVICE_FN bool holds(row_span span, int row) { return span.begin <= row && row < span.end; }

/* This block's rows of the span are this one and every gridDim.x-th after it. */
DEVICE_FN int first_of_block(row_span span) {
    return span.begin + (int)((block_number() + gridDim.x - span.begin % gridDim.x) % gridDim.x);
}
