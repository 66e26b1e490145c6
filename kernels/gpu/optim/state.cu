/* AdamW on state in any format, and copies between formats. A thread has four neighbouring elements
 * of every operand, so 32 lanes have a group. In a WHOLE tile all are there, and aligned. */
#include "chunks.cuh"

enum { GROUP_LANES = (int)TFAN_STATE_GROUP / THREAD_ELEMENTS };
static_assert((int)GROUP_LANES <= LANES, "a group's scale is found within a warp");

using four_values = float[THREAD_ELEMENTS];
using four_halves = packet<TFAN_BF16, THREAD_ELEMENTS>;

/* A thread's first element, and the end of all. */
struct place {
    int at, count;
};

/* 16-bit elements fill only `low`. So no load shares registers with one that is not taken, for
 * which it would wait. */
struct loaded_state {
    four_halves low, high;
    float scale;
};

/* Gradients and parameters are read as state without scales. */
DEVICE_FN tfan_state plain_from(const void *data, tfan_dtype dtype, int64_t first) {
    return {data ? element_at(data, dtype, first) : nullptr, (tfan_state_format)dtype, nullptr};
}

DEVICE_FN tfan_state scaled_from(const tfan_state &given, int64_t first) {
    tfan_state s = state_from(given, first);
    if (s.format != TFAN_STATE_SCALED_F16) s.scales = nullptr;
    return s;
}

template <typename... States> DEVICE_FN bool are_aligned(const States &...s) {
    return (((uintptr_t)s.data % (s.format == TFAN_STATE_F32 ? 16 : 8) == 0) && ...);
}

/* Zeros past the end, and unless `wanted`. */
template <bool WHOLE> DEVICE_FN loaded_state load_state(const tfan_state &s, place p, bool wanted) {
    const bool is_wide = s.format == TFAN_STATE_F32;
    loaded_state loaded = {{}, {}, 1.0f};
    if (s.scales && (WHOLE || p.at < p.count)) loaded.scale = s.scales[p.at / TFAN_STATE_GROUP];
    if constexpr (WHOLE) {
        const int half = is_wide ? 2 * p.at : p.at;
        loaded.low = load_packet<TFAN_BF16, 4>(s.data, half, wanted);
        loaded.high = load_packet<TFAN_BF16, 4>(s.data, half + 4, wanted && is_wide);
    } else {
        uint32_t bits[THREAD_ELEMENTS];
        UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++) {
            const bool is_there = wanted && p.at + i < p.count;
            bits[i] = load_packet<TFAN_F32, 1>(s.data, p.at + i, is_there && is_wide).words[0] |
                      load_packet<TFAN_BF16, 1>(s.data, p.at + i, is_there && !is_wide).words[0];
        }
        loaded.low = {{is_wide ? bits[0] : bits[0] | bits[1] << 16,
                       is_wide ? bits[1] : bits[2] | bits[3] << 16}};
        loaded.high = {{bits[2], bits[3]}};
    }
    return loaded;
}

/* For any format but remainders. */
DEVICE_FN void decode(four_values &values, tfan_state_format format, const loaded_state &loaded) {
    const uint32_t *low = loaded.low.words, *high = loaded.high.words;
    if (format == TFAN_STATE_F32) {
        unpack(values, packet<TFAN_F32, 4>{{low[0], low[1], high[0], high[1]}});
    } else if (format == TFAN_STATE_SCALED_F16) {
        unpack(values, packet<TFAN_F16, 4>{{low[0], low[1]}});
        UNROLL for (float &value : values)
            value *= loaded.scale;
    } else {
        unpack(values, loaded.low);
    }
}

DEVICE_FN void decode_weights(four_values &values, tfan_state_format format,
                              const loaded_state &loaded, const four_values &parameter) {
    if (format != TFAN_STATE_REMAINDER) return decode(values, format, loaded);
    UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++)
        values[i] = with_remainder(parameter[i], (int16_t)(loaded.low.words[i / 2] >> i % 2 * 16));
}

template <bool WHOLE, tfan_dtype T>
DEVICE_FN void store_four(void *data, place p, packet<T, THREAD_ELEMENTS> stored) {
    if constexpr (WHOLE) {
        store_packet(data, p.at, true, stored);
    } else {
        UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++) {
            const uint32_t bits = T == TFAN_F32 ? stored.words[T == TFAN_F32 ? i : 0]
                                                : stored.words[i / 2] >> i % 2 * 16;
            store_packet(data, p.at + i, p.at + i < p.count, packet<T, 1>{{bits}});
        }
    }
}

/* For any format but remainders. The whole warp makes the call, with nothing finite but 0 past the
 * end. Its lanes have used the old scale by the time that they agree on the new one. */
template <bool WHOLE>
DEVICE_FN void store_state(const tfan_state &s, place p, const four_values &values) {
    if (s.format == TFAN_STATE_F32) {
        store_four<WHOLE>(s.data, p, rounded<TFAN_F32>(values));
    } else if (s.format == TFAN_STATE_BF16) {
        store_four<WHOLE>(s.data, p, rounded<TFAN_BF16>(values));
    } else if (!s.scales) {
        store_four<WHOLE>(s.data, p, rounded<TFAN_F16>(values));
    } else {
        uint32_t largest = 0;
        UNROLL for (const float value : values)
            largest = max(largest, finite_magnitude(value));
        const int exponent =
            scale_exponent((int)GROUP_LANES == LANES ? warp_reduction<MAX>(largest)
                                                     : lane_reduction<MAX>(largest, GROUP_LANES));
        four_values scaled;
        UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++)
            scaled[i] = scaled_for_f16(values[i], exponent);
        store_four<WHOLE>(s.data, p, rounded<TFAN_F16>(scaled));
        if (p.at % TFAN_STATE_GROUP == 0 && (WHOLE || p.at < p.count))
            s.scales[p.at / TFAN_STATE_GROUP] = power_of_two(exponent);
    }
}

template <bool WHOLE>
DEVICE_FN void store_remainders(void *data, place p, const four_values &weight,
                                const four_values &parameter) {
    four_halves stored = {};
    UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++)
        stored.words[i / 2] |= (uint32_t)remainder_of(weight[i], parameter[i]) << i % 2 * 16;
    store_four<WHOLE>(data, p, stored);
}

/* Leaves in `values` what it has stored. */
template <bool WHOLE>
DEVICE_FN void store_stochastically(const tfan_state &s, place p, four_values &values,
                                    uint32_t key) {
    if (s.format != TFAN_STATE_F32) {
        UNROLL for (float &value : values)
            value = rounded_stochastically(value, dropped_bits(s.format), key);
    }
    store_state<WHOLE>(s, p, values);
}

/* ---- AdamW ---- */

/* What is the same for a whole block. It stays in shared memory, which leaves the registers to the
 * loads in flight. */
struct block_work {
    tfan_state gradient, parameter, weight, m, v;
    adamw_terms terms;
    random_words keys;
    bool takes_edits;
};

template <bool WHOLE> DEVICE_FN void update_tile(const block_work &s, place p) {
    const bool is_split = s.weight.format == TFAN_STATE_REMAINDER;
    const loaded_state loaded[] = {load_state<WHOLE>(s.gradient, p, true),
                                   load_state<WHOLE>(s.parameter, p, is_split || s.takes_edits),
                                   load_state<WHOLE>(s.weight, p, true),
                                   load_state<WHOLE>(s.m, p, true),
                                   load_state<WHOLE>(s.v, p, true)};
    four_values g, parameter, weight, m, v;
    decode(g, s.gradient.format, loaded[0]), decode(parameter, s.parameter.format, loaded[1]);
    decode_weights(weight, s.weight.format, loaded[2], parameter);
    decode(m, s.m.format, loaded[3]), decode(v, s.v.format, loaded[4]);
    if (s.takes_edits) {
        four_values expected;
        if (s.parameter.format == TFAN_STATE_BF16)
            unpack(expected, rounded<TFAN_BF16>(weight));
        else
            unpack(expected, rounded<TFAN_F16>(weight));
        UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++)
            weight[i] = unless_edited(weight[i], expected[i], parameter[i]);
    }
    UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++) {
        move_moments(&s.terms, g[i], weight[i], &m[i], &v[i]);
        weight[i] = moved_weight(&s.terms, weight[i], m[i], sqrtf(v[i]));
    }
    store_stochastically<WHOLE>(s.m, p, m, s.keys.word[M_KEY]);
    store_stochastically<WHOLE>(s.v, p, v, s.keys.word[V_KEY]);
    if (is_split) {
        UNROLL for (int i = 0; i < THREAD_ELEMENTS; i++)
            parameter[i] = rounded_away(weight[i]);
        store_remainders<WHOLE>(s.weight.data, p, weight, parameter);
        store_four<WHOLE>(s.parameter.data, p, rounded<TFAN_BF16>(parameter));
    } else {
        store_stochastically<WHOLE>(s.weight, p, weight, s.keys.word[WEIGHT_KEY]);
        if (s.parameter.data) store_state<WHOLE>(s.parameter, p, weight);
    }
}

static __global__ void __launch_bounds__(OPTIM_THREADS, 4) update_16_bit_chunks(
    KERNEL_ARGS(adamw_args) a) {
    pdl_wait();
    if (is_skipped(&a)) return;
    const chunk c = find_part(a);
    if (c.count <= 0) return;
    const tfan_adamw_tensor *t = (const tfan_adamw_tensor *)c.entry;
    const tfan_vector values = t->gradient.values, copy = t->rounded;
    __shared__ block_work s;
    if (threadIdx.x == 0)
        s = {plain_from(values.data, values.dtype, c.first),
             plain_from(copy.data, copy.dtype == TFAN_F16 ? TFAN_F16 : TFAN_BF16, c.first),
             scaled_from(t->weight, c.first),
             scaled_from(t->exp_avg, c.first),
             scaled_from(t->exp_avg_sq, c.first),
             adamw_terms_of(t),
             rounding_keys(*t->step),
             looks_for_edits(&a, t)};
    __syncthreads();
    const int own = (int)threadIdx.x * THREAD_ELEMENTS;
    const int in_whole_tiles = are_aligned(s.gradient, s.parameter, s.weight, s.m, s.v)
                                   ? c.count - c.count % OPTIM_TILE
                                   : 0;
    NO_UNROLL for (int done = 0; done < in_whole_tiles; done += OPTIM_TILE)
        update_tile<true>(s, {done + own, c.count});
    NO_UNROLL for (int done = in_whole_tiles; done < c.count; done += OPTIM_TILE)
        update_tile<false>(s, {done + own, c.count});
}

/* ---- The copy, which only checkpoints and a first step wait for ---- */

static __global__ void __launch_bounds__(OPTIM_THREADS) copy_state(
    KERNEL_ARGS(tfan_copy_state_params) a) {
    const int64_t first = (int64_t)blockIdx.x * OPTIM_TILE;
    const place p = {(int)threadIdx.x * THREAD_ELEMENTS,
                     (int)min_i64(a.elements - first, OPTIM_TILE)};
    const tfan_state from = scaled_from(a.from, first), to = scaled_from(a.to, first);
    pdl_wait();
    four_values parameter, values;
    decode(parameter, TFAN_STATE_BF16,
           load_state<false>(plain_from(a.rounded, TFAN_BF16, first), p, has_remainders(&a)));
    decode_weights(values, from.format, load_state<false>(from, p, true), parameter);
    if (to.format == TFAN_STATE_REMAINDER)
        store_remainders<false>(to.data, p, values, parameter);
    else
        store_state<false>(to, p, values);
}

const void *const update_16_bit_chunks_kernel = (const void *)update_16_bit_chunks;
const void *const copy_state_kernel = (const void *)copy_state;
