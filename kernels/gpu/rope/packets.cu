/* RoPE on heads that are made of 16-byte packets. A lane holds two packets of a head, chosen so
 * that it has both sides of each of its pairs. */
#include "tile.cuh"

/* ---- A lane's share of a head ---- */

typedef struct {
    int columns[2];
} lane_layout;

typedef struct {
    lane_layout source, target;
    bool holds[2], turns, normed;
    int slots[2]; /* of the turns of its first N / 2 pairs, and of its other N / 2 */
} lane_share;

/* A head has three runs of features: before, in and after the turned ones. A lane has a packet from
 * each half of one run, so that neighbouring lanes have neighbouring packets. Only pairs that go
 * between adjacent places and halves need two packets that lie together. */
template <rope_kind KIND, int N>
DEVICE_FN lane_share share_of(const rope_args *a, const tile_place *place) {
    const tfan_rotation *rotation = &a->pass.p.rotation;
    const int dim = (int)a->pass.p.dim, at = 2 * N * place->lane;
    const int first = (int)rotation->first, last = first + (int)rotation->features;
    const int begin = at < first ? 0 : at < last ? first : last;
    const int end = at < first ? first : at < last ? last : dim;
    const int inside = (at - begin) / 2, half = (end - begin + N) / (2 * N) * N;

    lane_share share;
    share.turns = at >= first && at < last && place->head.part != TFAN_ROPE_V;
    share.normed = KIND != ROPE_PLAIN && place->head.part < NORMED_PARTS;
    share.holds[0] = place->has_head && at < dim;
    share.holds[1] = share.holds[0] && begin + half + inside < end;
    const bool stays_adjacent = rotation->pairs == TFAN_ROPE_ADJACENT;
    const lane_layout apart = {{begin + inside, begin + half + inside}}, together = {{at, at + N}};
    const bool mixed = KIND == ROPE_PLAIN && share.turns && !stays_adjacent;
    share.source = mixed && source_is_adjacent(&a->pass) ? together : apart;
    share.target = mixed && target_is_adjacent(&a->pass) ? together : apart;
    share.slots[0] = turn_slot(stays_adjacent ? inside / 2 : inside);
    share.slots[1] = turn_slot(stays_adjacent ? (half + inside) / 2 : inside + N / 2);
    return share;
}

/* A lane's first packet in one item, and the bytes to its other one and to the next item. */
typedef struct {
    char *first;
    int apart;
    int64_t step;
} lane_addresses;

template <tfan_dtype T>
DEVICE_FN lane_addresses addresses_in(const tfan_heads *heads, lane_layout layout,
                                      const rope_args *a, const tile_place *place, rope_tile tile) {
    const void *head = head_start(heads, T, token_at(a, tile, place->token), place->head);
    return {(char *)element_at(head, T, layout.columns[0]),
            (layout.columns[1] - layout.columns[0]) * dtype_bytes(T),
            heads->stride[!a->along_batch] * (a->block_tokens * dtype_bytes(T))};
}

/* ---- Staging. Items wait in shared memory, so registers do not bound the bytes in flight. ---- */

template <tfan_dtype T> using held = packet<T, PACKET<T>>[2];

/* Starts to copy an item of one operand, or zeros, to a thread's own two places, and moves on to
 * the next item. The thread can read them after cp_async_wait_all(). */
DEVICE_FN void stage_item(uint4 *to, lane_addresses *from, const lane_share *share, bool wanted) {
    UNROLL for (int i = 0; i < 2; i++) {
        const uint4 *packet = (const uint4 *)(from->first + i * from->apart);
#ifdef __HIPCC__
        to[i * ROPE_THREADS] = wanted && share->holds[i] ? *packet : uint4{};
#else
        cp_async_16(shared_address(to + i * ROPE_THREADS), packet,
                    wanted && share->holds[i] ? 16 : 0);
#endif
    }
    from->first += from->step;
}

template <tfan_dtype T> DEVICE_FN void read_item(held<T> &packets, const uint4 *staged) {
    UNROLL for (int i = 0; i < 2; i++)
        packets[i] = load_packet<T, PACKET<T>>(staged + i * ROPE_THREADS, 0, true);
}

template <tfan_dtype T, int N>
DEVICE_FN void unpack_held(float (&values)[2][N], const held<T> &packets) {
    UNROLL for (int i = 0; i < 2; i++)
        unpack(values[i], packets[i]);
}

/* ---- Arithmetic. Its values are in the order in which they lie in memory. ---- */

template <bool FROM_ADJACENT, bool TO_ADJACENT, int N>
DEVICE_FN void turn_between(float (&values)[2][N], const lane_share *share,
                            const rope_turn *turns) {
    float results[2][N];
    UNROLL for (int pair = 0; pair < N; pair++) {
        const int half = pair / (N / 2), within = pair % (N / 2);
        const rope_turn turn = turns[share->slots[half] + within];
        const float a = FROM_ADJACENT ? values[half][2 * within] : values[0][pair];
        const float b = FROM_ADJACENT ? values[half][2 * within + 1] : values[1][pair];
        UNROLL for (int side = 0; side < 2; side++)
            results[side][pair] = turned(&turn, side, a, b);
    }
    UNROLL for (int i = 0; i < 2 * N; i++)
        values[i / N][i % N] = TO_ADJACENT ? results[i % 2][i / 2] : results[i / N][i % N];
}

/* The launcher leaves a norm with mixed pairs to the other kernel. */
template <rope_kind KIND, int N>
DEVICE_FN void turn_pairs(float (&values)[2][N], const rope_pass *pass, const lane_share *share,
                          const rope_turn *turns) {
    const tfan_rope_pairs pairs = pass->p.rotation.pairs;
    if (pairs == TFAN_ROPE_HALVES)
        turn_between<false, false>(values, share, turns);
    else if (pairs == TFAN_ROPE_ADJACENT || KIND != ROPE_PLAIN)
        turn_between<true, true>(values, share, turns);
    else if (pass->backward)
        turn_between<false, true>(values, share, turns);
    else
        turn_between<true, false>(values, share, turns);
}

/* Returns rstd. */
template <int N> DEVICE_FN float normalise(float (&values)[2][N], const rope_args *a) {
    const float rstd = head_rstd(a, sum_of_squares(values[0]) + sum_of_squares(values[1]));
    UNROLL for (int i = 0; i < 2 * N; i++)
        values[i / N][i % N] *= rstd;
    return rstd;
}

template <int N> DEVICE_FN void apply_gains(float (&values)[2][N], const float (&gains)[2][N]) {
    UNROLL for (int i = 0; i < 2 * N; i++)
        values[i / N][i % N] *= gains[i / N][i % N];
}

/* `g` is the gradient of the norm's result, and becomes that of x. */
template <tfan_dtype T, int N>
DEVICE_FN void norm_backward(float (&g)[2][N], const rope_args *a, const held<T> &x,
                             const float (&gains)[2][N], float (&sums)[2][N], bool counts) {
    float h[2][N], gh = 0;
    unpack_held<T>(h, x);
    const float rstd = normalise(h, a);
    UNROLL for (int i = 0; i < 2 * N; i++)
        if (counts) sums[i / N][i % N] += g[i / N][i % N] * h[i / N][i % N];
    apply_gains(g, gains);
    UNROLL for (int i = 0; i < 2 * N; i++)
        gh += g[i / N][i % N] * h[i / N][i % N];
    const float mean_gh = head_mean(a, gh);
    UNROLL for (int i = 0; i < 2 * N; i++)
        g[i / N][i % N] = norm_gradient(g[i / N][i % N], h[i / N][i % N], rstd, 0, mean_gh);
}

template <int N>
DEVICE_FN void load_gains(float (&gains)[2][N], const tfan_rope_params *p, int part,
                          const lane_share *share) {
    const tfan_vector weight = p->parts[part].weight;
    UNROLL for (int i = 0; i < 2; i++) {
        load_values(gains[i], weight.data, weight.dtype, share->source.columns[i],
                    weight.data && share->holds[i]);
        UNROLL for (float &gain : gains[i])
            gain = head_gain(p, part, gain);
    }
}

/* Replaces the source's packets by the target's. The whole warp calls this. */
template <tfan_dtype T, rope_kind KIND, int N>
DEVICE_FN void finish_item(held<T> &packets, const held<T> &x, const rope_args *a,
                           const lane_share *share, const rope_turn *turns, bool exists,
                           const float (&gains)[2][N], float (&sums)[2][N]) {
    float values[2][N];
    unpack_held<T>(values, packets);
    if (KIND == ROPE_NORM_FWD) normalise(values, a), apply_gains(values, gains);
    if (KIND == ROPE_NORM_BWD) {
        if (share->turns) turn_pairs<KIND>(values, &a->pass, share, turns);
        norm_backward<T>(values, a, x, gains, sums, exists);
    }
    /* The rest keeps its bits. */
    if (KIND == ROPE_PLAIN ? share->turns : share->normed) {
        if (KIND != ROPE_NORM_BWD && share->turns) turn_pairs<KIND>(values, &a->pass, share, turns);
        packets[0] = rounded<T>(values[0]), packets[1] = rounded<T>(values[1]);
    }
}

/* ---- The kernel ----
 *
 * A block starts all of a tile's copies, and makes the turns while they are under way. In the
 * norm's backward, each item that is done makes room for the next tile's. */

constexpr int BLOCKS_ON_AN_SM[ROPE_KINDS] = {8, 6, 4};

template <tfan_dtype T, rope_kind KIND>
static __global__ void __launch_bounds__(ROPE_THREADS, BLOCKS_ON_AN_SM[KIND])
    rope_packets( KERNEL_ARGS(rope_args) a) {
    constexpr int N = PACKET<T>, PACKETS = ROPE_PACKETS(KIND);
    constexpr bool BACKWARD = KIND == ROPE_NORM_BWD;
    const tile_place place = place_of_thread(&a);
    const lane_share share = share_of<KIND, N>(&a, &place);
    const int part = place.head.part;
    const tfan_heads *sources = source_of(&a.pass, part), *targets = target_of(&a.pass, part);
    const tfan_heads *inputs = share.normed ? &a.pass.p.parts[part].x : sources;
    const bool stores = targets->data;

    rope_tile coming;
    lane_addresses from, x_from;
    const auto look_at = [&](uint32_t number) {
        coming = tile_at(&a, number);
        from = addresses_in<T>(sources, share.source, &a, &place, coming);
        x_from = addresses_in<T>(inputs, share.target, &a, &place, coming);
    };
    uint4 *const staged = (uint4 *)block_shared_memory() + (a.turn_slots + (int)threadIdx.x);
    const auto place_of = [&](int item, int operand) {
        return staged + (item * PACKETS + 2 * operand) * ROPE_THREADS;
    };
    const auto stage = [&](int i) {
        const bool exists = i * a.block_tokens + place.token < coming.tokens;
        stage_item(place_of(i, 0), &from, &share, exists);
        if (BACKWARD) stage_item(place_of(i, 1), &x_from, &share, exists && share.normed);
    };
    uint32_t number = first_tile(&a);
    look_at(number);
    wait_with_addresses(from.first);
    pdl_launch_dependents();
    NO_UNROLL for (int i = 0; i < a.items; i++)
        stage(i);

    float gains[2][N], sums[2][N] = {};
    if (KIND != ROPE_PLAIN) load_gains(gains, &a.pass.p, part, &share);
    do {
        const rope_tile tile = coming;
        share_turns(&a, tile);
        lane_addresses to = addresses_in<T>(targets, share.target, &a, &place, tile);
        if (BACKWARD) look_at(number += tile_step(&a));
        cp_async_wait_all();
        __syncthreads();
        NO_UNROLL for (int i = 0; i < a.items; i++) {
            const int token = i * a.block_tokens + place.token;
            const bool exists = share.holds[0] && token < tile.tokens;
            held<T> item, x = {};
            read_item<T>(item, place_of(i, 0));
            if (BACKWARD) read_item<T>(x, place_of(i, 1));
            finish_item<T, KIND>(item, x, &a, &share, turns_of(&a, exists ? token : 0), exists,
                                 gains, sums);
            UNROLL for (int j = 0; j < 2; j++)
                store_packet(to.first + j * to.apart, 0, exists && share.holds[j] && stores,
                             item[j]);
            to.first += to.step;
            /* After the last tile the sums take this memory, so no zeros may be on their way. */
            if (BACKWARD && coming.tokens > 0) stage(i);
        }
        if (BACKWARD) __syncthreads();
    } while (BACKWARD && coming.tokens > 0);
    if constexpr (BACKWARD) {
        UNROLL for (int i = 0; i < 2; i++)
            store_packet(sums_of_team(&a, team_of_thread(&a)), share.target.columns[i],
                         share.holds[i], rounded<TFAN_F32>(sums[i]));
        store_partials(&a);
    }
}

#define KINDS(T)                                                                                   \
    {(const void *)rope_packets<T, ROPE_PLAIN>, (const void *)rope_packets<T, ROPE_NORM_FWD>,      \
     (const void *)rope_packets<T, ROPE_NORM_BWD>}

const void *const rope_packet_kernels[3][ROPE_KINDS] = {KINDS(TFAN_F32), KINDS(TFAN_BF16),
                                                        KINDS(TFAN_F16)};
