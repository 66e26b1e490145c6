/* A packet: N neighbouring elements in their stored form, moved by the widest accesses that their
 * size allows. Its address is a multiple of that size, or of 16. */
#pragma once

#include "gpu/ptx/compiler.cuh"
#include "gpu/ptx/convert.cuh"
#include "gpu/ptx/memory.cuh"
#include "gpu/vendor.h"

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

/* The elements in 16 bytes. */
template <tfan_dtype T> constexpr int PACKET = T == TFAN_F32 ? 4 : 8;

template <tfan_dtype T, int N> struct packet {
    enum { BYTES = N * (T == TFAN_F32 ? 4 : 2), WORDS = (BYTES + 3) / 4 };
    alignas(WORDS < 4 ? 4 * WORDS : 16) uint32_t words[WORDS];
};

/* Zeros unless `wanted`. */
template <tfan_dtype T, int N>
DEVICE_FN packet<T, N> load_packet(const void *row, int column, bool wanted) {
    packet<T, N> loaded = {};
    if constexpr (packet<T, N>::BYTES == 2) {
        if (wanted) loaded.words[0] = ((const uint16_t *)row)[column];
    } else {
        if (wanted) loaded = *(const packet<T, N> *)element_at(row, T, column);
    }
    return loaded;
}

/* The same for 16 bytes that nothing will read again. */
template <tfan_dtype T>
DEVICE_FN packet<T, PACKET<T>> load_packet_once(const void *from, bool wanted) {
    uint4 words = {};
    if (wanted) words = load_once((const uint4 *)from);
    return {{words.x, words.y, words.z, words.w}};
}

template <tfan_dtype T, int N> DEVICE_FN void unpack(float (&values)[N], packet<T, N> stored) {
    UNROLL for (int i = 0; i < N; i++) {
        values[i] = T == TFAN_F32 ? __uint_as_float(stored.words[T == TFAN_F32 ? i : 0])
                    : i % 2       ? high_of_pair<T>(stored.words[i / 2])
                                  : low_of_pair<T>(stored.words[i / 2]);
    }
}

template <tfan_dtype T, int N> DEVICE_FN packet<T, N> rounded(const float (&values)[N]) {
    packet<T, N> stored;
    UNROLL for (int i = 0; i < packet<T, N>::WORDS; i++) {
        stored.words[i] = T == TFAN_F32 ? __float_as_uint(values[i])
                                        : pack_pair<T>(values[2 * i % N], values[(2 * i + 1) % N]);
    }
    return stored;
}

template <tfan_dtype T, int N>
DEVICE_FN void store_packet(void *row, int column, bool wanted, packet<T, N> stored) {
    if constexpr (packet<T, N>::BYTES == 2) {
        if (wanted) ((uint16_t *)row)[column] = (uint16_t)stored.words[0];
    } else {
        if (wanted) *(packet<T, N> *)element_at(row, T, column) = stored;
    }
}

/* The same packet. The compiler unpacks it again, rather than keep the floats of an earlier unpack
 * in twice the registers. */
template <tfan_dtype T, int N> DEVICE_FN packet<T, N> opaque(packet<T, N> stored) {
    UNROLL for (uint32_t &word : stored.words)
        make_opaque(&word);
    return stored;
}

/* Unpacks with other instructions than `unpack`. ptxas sees through `opaque`, and would spill the
 * earlier floats rather than make them twice. */
template <tfan_dtype T, int N>
DEVICE_FN void unpack_again(float (&values)[N], packet<T, N> stored) {
    stored = opaque(stored);
    if constexpr (T == TFAN_F32) {
        unpack(values, stored);
    } else {
        UNROLL for (int i = 0; i < N; i++) {
            const uint32_t pair = stored.words[i / 2], swapped = __byte_perm(pair, 0, 0x1032);
            values[i] = T == TFAN_BF16
                            ? __uint_as_float(__byte_perm(pair, 0, i % 2 ? 0x3244 : 0x1044))
                        : i % 2 ? low_of_pair<T>(swapped)
                                : high_of_pair<T>(swapped);
        }
    }
}

/* Has the values worked out by this point, which frees the registers that they came from. */
template <int N> DEVICE_FN void compute_now(float (&values)[N]) {
    UNROLL for (float &value : values) {
        uint32_t bits = __float_as_uint(value);
        make_opaque(&bits);
        value = __uint_as_float(bits);
    }
}

/* pdl_wait(), but only once these addresses of packets have been worked out, so that this work
 * overlaps the kernel ahead. Left alone, ptxas puts the wait first. The condition always holds,
 * since no packet has an odd address. */
template <typename... Pointers> DEVICE_FN void wait_with_addresses(Pointers... addresses) {
    if (((uintptr_t)addresses & ...) != UINTPTR_MAX) pdl_wait();
}

/* The forms for operands whose dtype is known only at run time. */

template <int N>
DEVICE_FN void load_values(float (&values)[N], const void *row, tfan_dtype dtype, int column,
                           bool wanted) {
    if (dtype == TFAN_BF16) {
        unpack(values, load_packet<TFAN_BF16, N>(row, column, wanted));
    } else if (dtype == TFAN_F32) {
        unpack(values, load_packet<TFAN_F32, N>(row, column, wanted));
    } else {
        unpack(values, load_packet<TFAN_F16, N>(row, column, wanted));
    }
}

template <int N>
DEVICE_FN void store_values(void *row, tfan_dtype dtype, int column, bool wanted,
                            const float (&values)[N]) {
    if (dtype == TFAN_BF16) {
        store_packet(row, column, wanted, rounded<TFAN_BF16>(values));
    } else if (dtype == TFAN_F32) {
        store_packet(row, column, wanted, rounded<TFAN_F32>(values));
    } else {
        store_packet(row, column, wanted, rounded<TFAN_F16>(values));
    }
}

DEVICE_FN float load_element(const void *row, tfan_dtype dtype, int column) {
    if (dtype == TFAN_F32) return ((const float *)row)[column];
    const uint16_t bits = ((const uint16_t *)row)[column];
    return dtype == TFAN_BF16 ? low_of_pair<TFAN_BF16>(bits) : low_of_pair<TFAN_F16>(bits);
}

DEVICE_FN void store_element(void *row, tfan_dtype dtype, int column, float value) {
    if (dtype == TFAN_F32) {
        ((float *)row)[column] = value;
    } else {
        ((uint16_t *)row)[column] = (uint16_t)(dtype == TFAN_BF16 ? pack_pair<TFAN_BF16>(value, 0)
                                                                  : pack_pair<TFAN_F16>(value, 0));
    }
}
