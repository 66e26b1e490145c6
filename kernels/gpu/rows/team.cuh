/* The threads that share a row: part of a wave, several waves, or several blocks of a cluster. */
#pragma once

#include "kernels.h"
#include "packet.cuh"
#ifdef HAS_CLUSTERS
#include "cluster.cuh"
#endif

/* Blocks of a forward kernel that share a processor: two, unless fp32 rows leave no room. */
#define FWD_BLOCKS(dtype, elements) ((dtype) == TFAN_F32 && (elements) > 16 ? 1 : 2)

typedef struct {
    int team_log2, cluster_log2;
    int rank, size;     /* this thread's, in the team */
    int64_t number;     /* the team's, in the plan, which is also its first row */
    int64_t teams;      /* in the plan */
    int block_team;     /* the team's number within this block */
    uint32_t exchanges; /* so far */
} row_team;

/* `block` counts from the plan's first. Every thread of the block calls this, once. */
DEVICE_FN row_team join_team(const row_plan *plan, int block) {
    const int thread = (int)threadIdx.x, block_teams = (int)blockDim.x >> plan->team_log2;
    row_team team;
    team.team_log2 = plan->team_log2;
    team.cluster_log2 = plan->cluster_log2;
    team.size = 1 << (plan->team_log2 + plan->cluster_log2);
    team.rank =
        (int)(((uint32_t)block << plan->team_log2 | (thread & ((1 << plan->team_log2) - 1))) &
              (team.size - 1));
    team.block_team = thread >> plan->team_log2;
    team.number = (int64_t)(block >> plan->cluster_log2) * block_teams + team.block_team;
    team.teams = (int64_t)(plan->blocks >> plan->cluster_log2) * block_teams;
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

/* The column at which this thread's packet number `item` starts. */
template <int N> DEVICE_FN int packet_column(const row_team *team, int item) {
    return (item * team->size + team->rank) * N;
}

/* The row that a team is working on. */
typedef struct {
    row_index index;
    int cols; /* 0 past the last row */
} team_row;

DEVICE_FN team_row row_numbered(const tfan_row_shape *shape, int64_t number) {
    return {unfold_row(shape, number), number < shape->rows ? (int)shape->cols : 0};
}

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void load_row(packet<T, N> (&packets)[ITEMS], const tfan_rows *rows, const row_team *team,
                        team_row row) {
    const void *start = element_at(rows->data, T, row_offset(rows, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        packets[item] = load_packet<T, N>(start, column, column < row.cols);
    }
}

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void prefetch_row(const tfan_rows *rows, const row_team *team, team_row row) {
    const void *start = element_at(rows->data, T, row_offset(rows, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        if (column < row.cols) prefetch_to_l2(element_at(start, T, column));
    }
}

/* Asks L2 for the row of a team that has yet to start. Only wide teams have any `rows_ahead`. */
template <tfan_dtype T, int ELEMENTS>
DEVICE_FN void prefetch_ahead(const tfan_rows *rows, const tfan_row_shape *shape,
                              const row_team *team, const row_plan *plan) {
    if (ELEMENTS > 16 && plan->rows_ahead > 0)
        prefetch_row<T, ELEMENTS / PACKET<T>, PACKET<T>>(
            rows, team, row_numbered(shape, team->number + plan->rows_ahead));
}

template <tfan_dtype T, int ITEMS, int N>
DEVICE_FN void store_row(const tfan_rows *rows, const row_team *team, team_row row,
                         const float (&values)[ITEMS][N]) {
    void *start = element_at(rows->data, T, row_offset(rows, row.index));
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        store_packet(start, column, column < row.cols, rounded<T>(values[item]));
    }
}

/* How values combine. Under EXP_SUM a pair (top, sum) stands for sum * exp(top), with a finite top.
 */
enum { SUM, MAX, EXP_SUM };

template <int OP, int N> DEVICE_FN void combine(float (&values)[N], const float *others) {
    if constexpr (OP == EXP_SUM) {
        const float top = fmaxf(values[0], others[0]);
        values[1] = values[1] * fast_exp2((values[0] - top) * LOG2_E) +
                    others[1] * fast_exp2((others[0] - top) * LOG2_E);
        values[0] = top;
    } else {
        UNROLL for (int i = 0; i < N; i++)
            values[i] = OP == SUM ? values[i] + others[i] : fmaxf(values[i], others[i]);
    }
}

template <int OP, int N> DEVICE_FN void combine_with_lane(float (&values)[N], int mask) {
    float others[N];
    UNROLL for (int i = 0; i < N; i++)
        others[i] = shuffle_xor(values[i], mask);
    combine<OP>(values, others);
}

/* Within each group of `lanes` lanes, a power of two, or within the wave if that is smaller. */
template <int OP, int N> DEVICE_FN void reduce_lanes(float (&values)[N], int lanes) {
    if (lanes >= LANES) {
        UNROLL for (int mask = 1; mask < LANES; mask *= 2)
            combine_with_lane<OP>(values, mask);
    } else {
        NO_UNROLL for (int mask = 1; mask < lanes; mask *= 2)
            combine_with_lane<OP>(values, mask);
    }
}

/* Puts each wave's value where its whole team can read it, and returns the team's first slot.
 * Exchanges alternate between two sets of slots, so one barrier each is enough: nobody can be two
 * exchanges ahead of a wave that has yet to read. */
DEVICE_FN const float4 *exchange(row_team *team, float4 value) {
    const int lane = (int)threadIdx.x % LANES, set = (int)(team->exchanges % 2);
    const int slot_count = (int)blockDim.x / LANES << team->cluster_log2;
    float4 *slots = (float4 *)(block_shared_memory() + TEAM_BARRIER_BYTES) + set * slot_count +
                    team->block_team * (team->size / LANES);
#ifdef HAS_CLUSTERS
    if (team->cluster_log2 > 0) {
        mbarrier *delivered = (mbarrier *)block_shared_memory() + set;
        if (team->exchanges == 0) cluster_wait();
        if (threadIdx.x == 0) mbarrier_arrive_expecting(delivered, slot_count * (int)sizeof value);
        if (lane < 1 << team->cluster_log2)
            send_to_block(lane, slots + team->rank / LANES, value, delivered);
        mbarrier_wait(delivered, team->exchanges++ / 2 % 2);
        return slots;
    }
#endif
    if (lane == 0) slots[team->rank / LANES] = value;
    __syncthreads();
    team->exchanges++;
    return slots;
}

/* Combines over the team `values` that are already the same throughout each wave. Every thread of
 * the block makes the same calls, whether its team has a row or not. */
template <int OP, int N> DEVICE_FN void reduce_waves(row_team *team, float (&values)[N]) {
    static_assert(N <= TEAM_MAX_VALUES, "a slot is one float4");
    if (team->size <= LANES) return;
    const float4 *slots =
        exchange(team, make_float4(values[0], values[1 % N], values[2 % N], values[3 % N]));
    const int waves = team->size / LANES;
    int wave = (int)threadIdx.x % LANES & (waves - 1);
    const float4 first = slots[wave];
    const float firsts[] = {first.x, first.y, first.z, first.w};
    UNROLL for (int i = 0; i < N; i++)
        values[i] = firsts[i];
    NO_UNROLL for (wave += LANES; wave < waves; wave += LANES) {
        const float4 slot = slots[wave];
        const float others[] = {slot.x, slot.y, slot.z, slot.w};
        combine<OP>(values, others);
    }
    reduce_lanes<OP>(values, waves);
}

/* All the team's threads get the same bits. */
template <int N> DEVICE_FN void team_sum(row_team *team, float (&values)[N]) {
    reduce_lanes<SUM>(values, team->size);
    reduce_waves<SUM>(team, values);
}

DEVICE_FN float team_sum_one(row_team *team, float value) {
    float values[] = {value};
    team_sum(team, values);
    return values[0];
}

/* Whether a flag that is the same throughout each team is set in any team that has to make the same
 * calls as this one. */
DEVICE_FN bool any_neighbour(const row_team *team, bool flag) {
    if (team->size <= LANES) return any_lane(flag);
    return (int)blockDim.x == 1 << team->team_log2 ? flag : __syncthreads_or(flag) != 0;
}
