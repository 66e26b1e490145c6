/* A team, the threads that share a row: part of a warp, several warps, or several blocks of a
 * cluster. */
#pragma once

#include "gpu/common/reduce.cuh"
#include "kernels.h"
#ifdef HAS_CLUSTERS
#include "gpu/ptx/cluster.cuh"
#endif

typedef struct {
    int team_log2, cluster_log2;
    int rank, size;       /* this thread's, in the team */
    uint32_t group;       /* the number of the team's block or cluster, in the plan */
    uint32_t block_teams; /* in each block */
    uint32_t block_team;  /* the team's number within this block */
    uint32_t teams;       /* in the plan, if that is persistent */
    int64_t number;       /* the team's, in the plan, which is also its first row */
    uint32_t exchanges;   /* so far */
} row_team;

/* `block` counts from the plan's first. Every thread of the block calls this, once. */
DEVICE_FN row_team join_team(const row_plan *plan, uint32_t block) {
    const uint32_t thread = threadIdx.x;
    row_team team;
    team.team_log2 = plan->team_log2;
    team.cluster_log2 = plan->cluster_log2;
    team.size = 1 << (plan->team_log2 + plan->cluster_log2);
    team.rank = (int)((block << plan->team_log2 | (thread & ((1 << plan->team_log2) - 1))) &
                      (team.size - 1));
    team.group = block >> plan->cluster_log2;
    team.block_teams = blockDim.x >> plan->team_log2;
    team.block_team = thread >> plan->team_log2;
    team.teams = (plan->blocks >> plan->cluster_log2) * team.block_teams;
    team.number = (int64_t)((uint64_t)team.group * team.block_teams + team.block_team);
    team.exchanges = 0;
#ifdef HAS_CLUSTERS
    if (plan->cluster_log2 > 0) {
        if (thread < 2) mbarrier_init((mbarrier *)block_shared_memory() + thread, 1);
        mbarrier_init_fence();
        cluster_arrive();
    }
#endif
    return team;
}

/* Which of a launch's two jobs this block belongs to, and its team there. */
DEVICE_FN int job_of_block(const row_plan *plan) { return (int)blockIdx.x >= plan[0].blocks; }

DEVICE_FN row_team join_job(const row_plan *plan, int job) {
    return join_team(&plan[job], blockIdx.x - job * plan[0].blocks);
}

/* The row that a team of a streaming kernel is working on. */
typedef struct {
    row_index index;
    int cols; /* 0 past the last row */
} team_row;

DEVICE_FN team_row row_numbered(const tfan_row_shape *shape, int64_t number) {
    return {unfold_row(shape, number), number < shape->rows ? (int)shape->cols : 0};
}

DEVICE_FN uint32_t warps_of(const row_team *team) { return (uint32_t)team->size / LANES; }

/* Puts each warp's value where its whole team can read it, and returns the team's first slot.
 * Every thread of the block makes the same calls, whether its team has a row or not. Exchanges
 * alternate between two sets of slots, so one barrier each is enough: nobody can be two exchanges
 * ahead of a warp that has yet to read. */
DEVICE_FN const float4 *exchange(row_team *team, float4 value) {
    const uint32_t lane = threadIdx.x % LANES, warp = threadIdx.x / LANES;
    const uint32_t set = team->exchanges % 2, slot_count = blockDim.x / LANES << team->cluster_log2;
    float4 *slots = (float4 *)(block_shared_memory() + TEAM_BARRIER_BYTES) + set * slot_count;
#ifdef HAS_CLUSTERS
    if (team->cluster_log2 > 0) {
        mbarrier *delivered = (mbarrier *)block_shared_memory() + set;
        if (team->exchanges == 0) cluster_wait();
        if (lane < 1u << team->cluster_log2)
            st_async((int)lane, slots + (uint32_t)team->rank / LANES, value, delivered);
        if (threadIdx.x == 0)
            mbarrier_arrive_expect_tx(delivered, (int)(slot_count * sizeof value));
        mbarrier_wait(delivered, team->exchanges++ / 2 % 2);
        return slots;
    }
#endif
    if (lane == 0) slots[warp] = value;
    __syncthreads();
    team->exchanges++;
    return slots + (warp & -warps_of(team));
}

/* The lanes of a warp share out the slots: each takes this one and every LANES-th after it. */
DEVICE_FN const float4 *first_slot_of_lane(const row_team *team, const float4 *slots) {
    return slots + (threadIdx.x % LANES & (warps_of(team) - 1));
}

/* Sums over the team `values` that are already the same throughout each warp. */
template <int N> DEVICE_FN void sum_warps(row_team *team, float (&values)[N]) {
    static_assert(N <= TEAM_MAX_VALUES, "a slot is one float4");
    const float4 *slot = first_slot_of_lane(
        team, exchange(team, make_float4(values[0], values[1 % N], values[2 % N], values[3 % N])));
    const float4 first = *slot;
    const float firsts[] = {first.x, first.y, first.z, first.w};
    UNROLL for (int i = 0; i < N; i++)
        values[i] = firsts[i];
    UNROLL for (uint32_t warp = LANES; warp < TEAM_MAX_THREADS / LANES; warp += LANES) {
        if (warp >= warps_of(team)) break;
        const float4 next = slot[warp];
        const float others[] = {next.x, next.y, next.z, next.w};
        combine<SUM>(values, others);
    }
    reduce_lanes<SUM>(values, (int)warps_of(team));
}

/* All the team's threads get the same bits. */
template <int N> DEVICE_FN void team_sum(row_team *team, float (&values)[N]) {
    reduce_lanes<SUM>(values, team->size);
    if (team->size > LANES) sum_warps(team, values);
}

DEVICE_FN float team_sum_one(row_team *team, float value) {
    float values[] = {value};
    team_sum(team, values);
    return values[0];
}

/* Whether a flag that is the same throughout each team is set in any team that has to make the same
 * calls as this one. */
DEVICE_FN bool any_neighbour(const row_team *team, bool flag) {
    /* The vote also shows the compiler that a warp stays together. */
    if (team->size > LANES && team->block_teams > 1) flag = __syncthreads_or(flag) != 0;
    return any_lane(flag);
}
