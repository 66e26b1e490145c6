/* What RoPE's kernels share: a thread's place in a tile, the tile's turns, and the block's sums. */
#pragma once

#include "gpu/common/reduce.cuh"
#include "gpu/common/rmsnorm.cuh"
#include "kernels.h"

/* ---- Places ---- */

typedef struct {
    rope_head head;
    int lane;      /* in its team */
    int token;     /* its first in a tile; the others follow block_tokens apart */
    bool has_head; /* if not, it only helps with the turns */
} tile_place;

DEVICE_FN int team_of_thread(const rope_args *a) { return (int)threadIdx.x >> a->team_log2; }

DEVICE_FN int first_head_of_block(const rope_args *a) {
    return (int)(blockIdx.x % (uint32_t)a->head_blocks) * a->block_heads;
}

DEVICE_FN tile_place place_of_thread(const rope_args *a) {
    const uint32_t team = team_of_thread(a), heads = a->block_heads;
    const int token = (int)(team / heads), head = first_head_of_block(a) + (int)(team % heads);
    const bool has_head = token < a->block_tokens && head < all_heads(&a->pass.p);
    return {head_at(&a->pass.p, has_head ? head : 0), (int)threadIdx.x & ((1 << a->team_log2) - 1),
            token, has_head};
}

DEVICE_FN uint32_t first_tile(const rope_args *a) { return blockIdx.x / (uint32_t)a->head_blocks; }
DEVICE_FN uint32_t tile_step(const rope_args *a) { return gridDim.x / (uint32_t)a->head_blocks; }

typedef struct {
    uint32_t line, start;
    int tokens;
} rope_tile;

/* Lines take turns, so that those which share rows of the table find them in L2. Past the last
 * tile there are no tokens. */
DEVICE_FN rope_tile tile_at(const rope_args *a, uint32_t number) {
    const uint32_t tokens = a->block_tokens * a->items, start = number / a->lines * tokens;
    return {number % a->lines, start,
            number < a->tiles ? (int)min(tokens, a->line_tokens - start) : 0};
}

DEVICE_FN rope_token token_at(const rope_args *a, rope_tile tile, int token) {
    const uint32_t along = tile.start + token;
    return {a->along_batch ? along : tile.line, a->along_batch ? tile.line : along};
}

/* ---- Turns ---- */

DEVICE_FN int pair_count(const rope_args *a) { return (int)a->pass.p.rotation.features >> 1; }

/* Those of the `token`-th in shared memory, at their turn_slot. */
DEVICE_FN rope_turn *turns_of(const rope_args *a, int token) {
    return (rope_turn *)block_shared_memory() + token * turn_slot(pair_count(a));
}

enum { TURNS_IN_FLIGHT = 4 };

/* Those of the pairs from `first` on, `token_threads` apart. All are under way before any is used.
 */
template <tfan_dtype T>
DEVICE_FN void load_entries(float (&entries)[TURNS_IN_FLIGHT][2], const rope_args *a,
                            const void *const (&rows)[2], int first) {
    UNROLL for (int i = 0; i < TURNS_IN_FLIGHT; i++) {
        const int pair = min(first + i * a->token_threads, pair_count(a) - 1);
        UNROLL for (int side = 0; side < 2; side++)
            entries[i][side] = load_element(
                element_at(rows[side], T, pair * a->pass.entries[side].stride[2]), T, 0);
    }
}

/* The whole block calls this. */
DEVICE_FN void share_turns(const rope_args *a, rope_tile tile) {
    const rope_pass *pass = &a->pass;
    const tfan_rotation *rotation = &pass->p.rotation;
    const int number = (int)(threadIdx.x / (uint32_t)a->token_threads), pairs = pair_count(a);
    if (number >= tile.tokens || pairs == 0) return;
    const rope_token token = token_at(a, tile, number);
    const int64_t row = table_row(rotation, token);
    const void *const rows[2] = {element_at(pass->entries[0].data, rotation->dtype,
                                            entry_index(&pass->entries[0], token, row, 0)),
                                 element_at(pass->entries[1].data, rotation->dtype,
                                            entry_index(&pass->entries[1], token, row, 0))};
    NO_UNROLL for (int first = (int)threadIdx.x - number * a->token_threads; first < pairs;
                    first += TURNS_IN_FLIGHT * a->token_threads) {
        float entries[TURNS_IN_FLIGHT][2];
        if (!is_row(rotation, row)) {
            UNROLL for (auto &entry : entries)
                entry[0] = entry[1] = NAN;
        } else if (rotation->dtype == TFAN_F32) {
            load_entries<TFAN_F32>(entries, a, rows, first);
        } else if (rotation->dtype == TFAN_BF16) {
            load_entries<TFAN_BF16>(entries, a, rows, first);
        } else {
            load_entries<TFAN_F16>(entries, a, rows, first);
        }
        /* One copy of the sine's long code serves all. */
        NO_UNROLL for (int i = 0, pair = first;
                                                                          i < TURNS_IN_FLIGHT &&
                                                                          pair < pairs;
                                                                          i++, pair +=
                                                                               a->token_threads) {
            turns_of(a, number)[turn_slot(pair)] = turn_of(pass, entries[0][0], entries[0][1]);
            UNROLL for (int j = 2; j < 2 * TURNS_IN_FLIGHT; j++)
                entries[j / 2 - 1][j % 2] = entries[j / 2][j % 2];
        }
    }
}

/* ---- Norms. The whole warp calls these two. ---- */

DEVICE_FN float head_mean(const rope_args *a, float lanes_sum) {
    return lane_reduction<SUM>(lanes_sum, 1 << a->team_log2) *
           fast_reciprocal((float)(int)a->pass.p.dim);
}

DEVICE_FN float head_rstd(const rope_args *a, float lanes_squares) {
    return rsqrtf(head_mean(a, lanes_squares) + a->pass.p.eps);
}

/* ---- Weight gradients ---- */

DEVICE_FN float *sums_of_team(const rope_args *a, int team) {
    return (float *)((rope_turn *)block_shared_memory() + a->turn_slots) +
           team * (int)a->pass.p.dim;
}

/* Adds up, for q and for k, the sums that the block's teams have left in shared memory. */
DEVICE_FN void store_partials(const rope_args *a) {
    const tfan_rope_params *p = &a->pass.p;
    const int dim = (int)p->dim, first = first_head_of_block(a);
    const int queries = part_heads(&p->parts[TFAN_ROPE_Q]) - first;
    const int keys = part_heads(&p->parts[TFAN_ROPE_K]);
    __syncthreads();
    NO_UNROLL for (int i = (int)threadIdx.x; i < NORMED_PARTS * dim; i += (int)blockDim.x) {
        const int part = i >= dim, column = i - part * dim;
        const int begin = max(part * queries, 0), end = min(queries + part * keys, a->block_heads);
        if (!a->partials[part]) continue;
        float sum = 0;
        NO_UNROLL for (int token = 0; token < a->block_tokens; token++) {
            for (int head = begin; head < end; head++)
                sum += sums_of_team(a, token * a->block_heads + head)[column];
        }
        a->partials[part][blockIdx.x * partial_row_stride(dim) + column] = sum;
    }
}
