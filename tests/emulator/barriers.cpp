/* A block's sixteen named barriers, mbarriers, and a cluster's barrier. */
#include "machine.h"

namespace emulator {
namespace {

/* ---- Named barriers, which count whole warps ---- */

struct Arrival {
    int id, threads;
    bool flag;
    int generation; /* the result */
};

void arrive_at_named(Warp &warp, LaneSet lanes) {
    const Arrival first = warp.operands<Arrival>(*Members{lanes});
    NamedBarrier &barrier = warp.block->barriers[first.id];
    if (barrier.arrived & bit(warp.index))
        fault("a warp arrives twice at barrier %d before it opens", first.id);
    if (barrier.arrived && barrier.threads != first.threads)
        fault("barrier %d is used for %d threads and for %d", first.id, barrier.threads,
              first.threads);
    for (const int lane : Members{lanes}) {
        Arrival &arrival = warp.operands<Arrival>(lane);
        if (arrival.id != first.id) fault("lanes name barriers %d and %d", first.id, arrival.id);
        arrival.generation = barrier.generation;
        barrier.flags += arrival.flag;
    }
    barrier.threads = first.threads;
    barrier.arrived |= bit(warp.index);
    release_if_complete(*warp.block, barrier);
}

constexpr Collective SYNC_BLOCK = {"__syncthreads", arrive_at_named, true},
                     SYNC_NAMED = {"bar.sync", arrive_at_named},
                     ARRIVE_NAMED = {"bar.arrive", arrive_at_named};

constexpr Condition BARRIER_OPENED = {
    [](const void *barrier, int generation) {
        return ((const NamedBarrier *)barrier)->generation != generation;
    },
    [](const void *subject, int) {
        const auto *barrier = (const NamedBarrier *)subject;
        return text("barrier %td, which has %d of %d threads", barrier - machine.block->barriers,
                    LANES * __builtin_popcount(barrier->arrived),
                    barrier->threads ? barrier->threads : machine.launch.threads);
    }};

/* ---- mbarriers ---- */

struct Mbarrier {
    static constexpr int TAG = 0x2A5, MOST_ARRIVALS = (1 << 14) - 1, MOST_BYTES = (1 << 20) - 1;
    int64_t tag : 11, arrivals : 15, missing_arrivals : 15, missing_bytes : 21;
    uint64_t parity : 1; /* of the phase under way */
};

Mbarrier &place_of_mbarrier(uint32_t address) {
    static_assert(sizeof(Mbarrier) == 8);
    return *(Mbarrier *)machine.block->shared.at({address, 8}, 8, "an mbarrier");
}

Mbarrier &mbarrier_at(uint32_t address) {
    Mbarrier &barrier = place_of_mbarrier(address);
    if (barrier.tag != Mbarrier::TAG)
        fault("the mbarrier at byte %u is not initialised, or was overwritten",
              address - SHARED_START);
    return barrier;
}

void update(uint32_t address, int arrivals, int64_t expected_bytes) {
    Mbarrier &barrier = mbarrier_at(address);
    const int64_t bytes = barrier.missing_bytes + expected_bytes;
    if (arrivals > barrier.missing_arrivals)
        fault("the mbarrier at byte %u gets more than its %d arrivals in one phase",
              address - SHARED_START, (int)barrier.arrivals);
    if (bytes < -Mbarrier::MOST_BYTES || bytes > Mbarrier::MOST_BYTES)
        fault("the byte count of the mbarrier at byte %u overflows", address - SHARED_START);
    barrier.missing_bytes = bytes;
    barrier.missing_arrivals -= arrivals;
    if (barrier.missing_arrivals || barrier.missing_bytes) return;
    barrier.parity ^= 1;
    barrier.missing_arrivals = barrier.arrivals;
}

constexpr Collective ARRIVE_AS_WARP = {
    "mbarrier_arrive_warp", [](Warp &warp, LaneSet) { update(warp.operands<uint32_t>(0), 1, 0); }};

constexpr Condition PHASE_ENDED = {
    [](const void *barrier, int parity) { return ((const Mbarrier *)barrier)->parity != parity; },
    [](const void *subject, int parity) {
        const auto *barrier = (const Mbarrier *)subject;
        return text(
            "parity %d of the mbarrier at byte %u, which lacks %d of %d arrivals and %d bytes",
            parity, shared_address(subject) - SHARED_START, (int)barrier->missing_arrivals,
            (int)barrier->arrivals, (int)barrier->missing_bytes);
    }};

/* ---- A cluster's barrier ---- */

bool all_have_met(const Block &block, int meetings) {
    for (const int warp : Members{block.live_warps})
        for (const int lane : Members{block.warps[warp].alive})
            if (block.warps[warp].threads[lane].cluster_syncs < meetings) return false;
    return true;
}

constexpr Condition CLUSTER_SYNCED = {
    [](const void *subject, int meetings) {
        const auto *block = (const Block *)subject;
        return all_have_met(*block, meetings) && all_have_met(*block->peer, meetings);
    },
    [](const void *, int meetings) { return text("barrier.cluster number %d", meetings); }};

} // namespace

void release_if_complete(Block &block, NamedBarrier &barrier) {
    if (!barrier.arrived ||
        (barrier.threads ? LANES * __builtin_popcount(barrier.arrived) < barrier.threads
                         : (block.live_warps & ~barrier.arrived) != 0))
        return;
    barrier = {.generation = barrier.generation + 1, .last_flags = barrier.flags};
}

int sync_block(bool flag) {
    const NamedBarrier &barrier = machine.block->barriers[0];
    Arrival arrival = {0, 0, flag, 0};
    meet(SYNC_BLOCK, ALL_LANES, &arrival);
    wait_until(BARRIER_OPENED, &barrier, arrival.generation);
    return barrier.last_flags;
}

void named_barrier(int id, int threads, bool waits) {
    if (id < 0 || id > 15 || threads <= 0 || threads % LANES || threads > machine.launch.threads)
        fault("there is no barrier %d for %d threads", id, threads);
    Arrival arrival = {id, threads, false, 0};
    meet(waits ? SYNC_NAMED : ARRIVE_NAMED, ALL_LANES, &arrival);
    if (waits) wait_until(BARRIER_OPENED, &machine.block->barriers[id], arrival.generation);
}

void mbarrier_init(uint32_t barrier, int arrivals) {
    if (arrivals < 1 || arrivals > Mbarrier::MOST_ARRIVALS)
        fault("an mbarrier cannot count %d arrivals", arrivals);
    place_of_mbarrier(barrier) = {Mbarrier::TAG, arrivals, arrivals, 0, 0};
}

void mbarrier_arrive(uint32_t barrier, int bytes) {
    if (bytes < 0) fault("an mbarrier cannot expect %d bytes", bytes);
    update(barrier, 1, bytes);
    yield();
}

void mbarrier_arrive_warp(uint32_t barrier) { meet(ARRIVE_AS_WARP, ALL_LANES, &barrier); }

void mbarrier_arrive_cluster(int rank, uint32_t barrier) {
    {
        const InPeer in_peer(rank);
        update(barrier, 1, 0);
    }
    yield();
}

void cluster_sync() {
    if (!machine.block->peer) fault("cluster_sync in a block that is in no cluster");
    wait_until(CLUSTER_SYNCED, machine.block, ++machine.thread->cluster_syncs);
}

void deliver_bytes(uint32_t barrier, uint32_t bytes) { update(barrier, 0, -(int64_t)bytes); }

void deliver_arrival(uint32_t barrier) { update(barrier, 1, 0); }

void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    if (parity > 1) fault("an mbarrier has no parity %u", parity);
    wait_until(PHASE_ENDED, &mbarrier_at(barrier), (int)parity);
}

} // namespace emulator
