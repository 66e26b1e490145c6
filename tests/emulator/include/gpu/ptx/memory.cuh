/* Stands in for kernels/gpu/ptx/memory.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

DEVICE_FN uint4 load_once(const uint4 *from) { return *from; }
DEVICE_FN void prefetch_to_l2(const void *) {}
DEVICE_FN void prefetch_bulk_to_l2(const void *, uint32_t) {}
DEVICE_FN void pdl_wait() { emulator::pdl_wait(); }
DEVICE_FN void pdl_launch_dependents() {}

DEVICE_FN void cp_async_16(uint32_t to, const void *from, int bytes) {
    emulator::cp_async(to, 16, from, bytes);
}

template <int BYTES> DEVICE_FN void cp_async_if(bool wanted, uint32_t to, const void *from) {
    emulator::cp_async(to, BYTES, from, wanted ? BYTES : 0);
}

DEVICE_FN void cp_async_wait_all() { emulator::cp_async_wait_all(); }

DEVICE_FN void store_if(bool wanted, void *to, uint4 value) {
    if (!wanted) return;
    emulator::note_global_access();
    *(uint4 *)to = value;
}

template <typename Value> DEVICE_FN void store_if(bool wanted, Value *to, Value value) {
    if (!wanted) return;
    emulator::note_global_access();
    *to = value;
}

DEVICE_FN void red_add_if(bool wanted, float *to, float value) {
    if (wanted) atomicAdd(to, value);
}

enum { ATOMIC_FLOATS = 4 };

DEVICE_FN void red_add(float *to, const float *values) {
    float4 *at = (float4 *)to;
    *at = {at->x + values[0], at->y + values[1], at->z + values[2], at->w + values[3]};
}

DEVICE_FN int ld_acquire(const int *counter) {
    emulator::note_global_access();
    return *counter;
}

DEVICE_FN void wait_for_counter(const int *counter, int least) {
    emulator::wait_for_counter(counter, least);
}

DEVICE_FN void red_release_increment(int *counter) { atomicAdd(counter, 1); }

DEVICE_FN void st_relaxed(uint4 *to, uint4 words) { store_if(true, (void *)to, words); }

DEVICE_FN uint4 wait_for_words(const uint4 *from) {
    for (const unsigned *word : {&from->x, &from->y, &from->z, &from->w})
        emulator::wait_for_word(word);
    return *from;
}
