/* Ping-pong scheduling: consumer warpgroups take turns, in a circle, at one part of each step, so
 * that one's wgmma runs beside another's arithmetic. It takes the named barriers from 1 on. */
#pragma once

#include "gpu/ptx/warp.cuh"
#include "hardware.h"

typedef struct {
    int own, next; /* named barriers */
} pingpong;

template <int CONSUMERS> DEVICE_FN pingpong pingpong_of(int warpgroup) {
    return {1 + warpgroup, warpgroup == CONSUMERS - 1 ? 1 : 2 + warpgroup};
}

/* Begins the warpgroup's turn. The last warpgroup passes once before anyone waits. */
DEVICE_FN void pingpong_wait(pingpong p) { named_barrier_sync(p.own, 2 * WARPGROUP); }

/* Ends the turn once `result`, which is not negative, has been computed. Without that dependence
 * ptxas would move the arrival ahead of the arithmetic. */
DEVICE_FN void pingpong_pass(pingpong p, float result = 0) {
    named_barrier_arrive(p.next + (int)(__float_as_uint(result) >> 31), 2 * WARPGROUP);
}
