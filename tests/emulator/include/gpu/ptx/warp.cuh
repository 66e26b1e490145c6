/* Stands in for kernels/gpu/ptx/warp.cuh, which says what these do. */
#pragma once

#include "gpu/vendor.h"

/* Warp-specialised kernels read the signs of results. A NaN that NVIDIA's arithmetic makes has
 * none, while x86's is negative. */
DEVICE_FN unsigned bits_of_result(float x) { return isnan(x) ? 0x7FFFFFFF : __float_as_uint(x); }
#define __float_as_uint bits_of_result

DEVICE_FN bool elect_one() { return emulator::elect(); }

template <int REGISTERS> DEVICE_FN void setmaxnreg_dec() { emulator::setmaxnreg(REGISTERS, false); }

template <int REGISTERS> DEVICE_FN void setmaxnreg_inc() { emulator::setmaxnreg(REGISTERS, true); }

DEVICE_FN void named_barrier_sync(int id, int threads) {
    emulator::named_barrier(id, threads, true);
}

DEVICE_FN void named_barrier_arrive(int id, int threads) {
    emulator::named_barrier(id, threads, false);
}

template <int NANOSECONDS> DEVICE_FN void nanosleep() { emulator::yield(); }
