/* Consumer warpgroups take turns, in a circle, at one part of each step. */
#pragma once

#include "pipeline.cuh"

typedef struct {
    int own, next; /* named barriers */
} turn;

template <int CONSUMERS> DEVICE_FN turn turn_of(int warpgroup) {
    return {1 + warpgroup, warpgroup == CONSUMERS - 1 ? 1 : 2 + warpgroup};
}

DEVICE_FN void begin_turn(turn t) { named_barrier_sync(t.own, 2 * WARPGROUP); }

/* The turn lasts until `result`, which is not negative, has been computed. Without that dependence
 * ptxas would move the arrival ahead of the arithmetic. */
DEVICE_FN void end_turn(turn t, float result = 0) {
    named_barrier_arrive(t.next + (int)(__float_as_uint(result) >> 31), 2 * WARPGROUP);
}
