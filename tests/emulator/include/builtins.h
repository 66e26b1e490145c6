/* The keywords, types and functions that CUDA and HIP share, for kernels compiled as host C++. */
#pragma once

#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
/* Gathers these variables in the library's TLS segment, which is swapped from block to block. */
#define __shared__ thread_local

static const emulator::Index &threadIdx = emulator::thread_index, &blockIdx = emulator::block_index,
                             &blockDim = emulator::block_size, &gridDim = emulator::grid_size;

/* ---- Vectors ---- */

template <typename T> struct alignas(2 * sizeof(T)) vector_of_2 {
    T x, y;
};

template <typename T> struct alignas(4 * sizeof(T)) vector_of_4 {
    T x, y, z, w;
};

using int2 = vector_of_2<int>;
using uint2 = vector_of_2<unsigned>;
using float2 = vector_of_2<float>;
using int4 = vector_of_4<int>;
using uint4 = vector_of_4<unsigned>;
using float4 = vector_of_4<float>;

inline int2 make_int2(int x, int y) { return {x, y}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

/* ---- Arithmetic ---- */

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
    return picked;
}

/* Both ignore a NaN. They also stand in for libm's, which are calls. */
template <typename A, typename B> inline auto min(A a, B b) {
    const decltype(a + b) first = a, second = b;
    return first < second || __builtin_isnan((float)second) ? first : second;
}

template <typename A, typename B> inline auto max(A a, B b) {
    const decltype(a + b) first = a, second = b;
    return first > second || __builtin_isnan((float)second) ? first : second;
}

#define fminf min<float, float>
#define fmaxf max<float, float>

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 : x; }

/* ex2.approx.ftz, as 2^whole * e^(rest * ln 2) by Taylor's series. Free of branches and calls, so
 * that loops over it become vector code. */
inline float flushed_exp2(float x) {
    const float rounder = 0x1.8p23f, shifted = x + rounder;
    const float t = (x - (shifted - rounder)) * 0.6931471805599453f;
    const float tail = 1.f / 24 + t * (1.f / 120 + t * (1.f / 720));
    const float series = 1 + t * (1 + t * (1.f / 2 + t * (1.f / 6 + t * tail)));
    const float power = __uint_as_float(__float_as_uint(series) + (__float_as_uint(shifted) << 23));
    return x < -126 ? 0 : x < 128 ? power : x * INFINITY;
}

/* glibc declares functions of these names. */
#define rsqrtf(x) (1 / sqrtf(x))
#define __expf(x) flushed_exp2(1.4426950408889634f * (x))
#define __log2f log2f
#define __logf logf

inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0 : 1 / b); }

/* Never becomes part of a fused multiply-add. */
inline float __fmul_rn(float a, float b) {
    const volatile float product = a * b;
    return product;
}

/* ---- Blocks ---- */

inline void __syncthreads() { emulator::sync_block(false); }
inline int __syncthreads_or(int flag) { return emulator::sync_block(flag) != 0; }
inline int __syncthreads_and(int flag) { return emulator::sync_block(!flag) == 0; }

/* ---- Memory ---- */

template <typename T> inline T __ldg(const T *from) { return *from; }

/* Threads take turns on one core, so every update is atomic. Those on integers decide which block
 * does what, so other warps get the chance to come first. */
template <typename T, typename Update> inline T update_in_any_order(T *at, Update update) {
    emulator::yield();
    const T old = *at;
    *at = update(old);
    return old;
}

template <typename T, typename U> inline T atomicAdd(T *at, U value) {
    return update_in_any_order(at, [=](T old) { return old + (T)value; });
}

template <typename T, typename U> inline T atomicOr(T *at, U value) {
    return update_in_any_order(at, [=](T old) { return old | (T)value; });
}

template <typename T, typename U> inline T atomicMax(T *at, U value) {
    return update_in_any_order(at, [=](T old) { return max(old, (T)value); });
}

template <typename U> inline float atomicAdd(float *at, U value) {
    const float old = *at;
    *at = old + (float)value;
    return old;
}

inline void __threadfence() {}
