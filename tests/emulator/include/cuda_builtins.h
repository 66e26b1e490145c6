/* What CUDA adds to builtins.h. */
#pragma once

#include "builtins.h"

#define __CUDACC__ 1
#define __CUDA_ARCH__ 900

template <typename T> inline T __ldcs(const T *from) { return *from; }

inline void __trap() { emulator::fault("the kernel trapped"); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline unsigned __ballot_sync(unsigned mask, int flag) { return emulator::ballot(mask, flag); }
inline int __any_sync(unsigned mask, int flag) { return emulator::ballot(mask, flag) != 0; }
inline int __all_sync(unsigned mask, int flag) { return emulator::ballot(mask, flag) == mask; }

template <typename T> inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    static_assert(sizeof value <= sizeof(uint64_t));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(mask, bits, ((int)threadIdx.x % 32 & -width) | (source & (width - 1)));
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <typename T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
    const unsigned place = threadIdx.x % width;
    return __shfl_sync(mask, value, (int)(place >= distance ? place - distance : place), width);
}

template <typename T> inline T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
    const int lane = (int)threadIdx.x % 32, source = (lane ^ flip) % 32;
    return __shfl_sync(mask, value, source > (lane | (width - 1)) ? lane : source);
}
