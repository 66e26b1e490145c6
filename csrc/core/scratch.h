/* The scratch memory that a caller gives an operator. */
#pragma once

#include "shared/common.h"

/* Hands out parts of a workspace. A plan is made twice: first over no memory, to learn its size. */
typedef struct {
    char *memory;
    size_t used;
} scratch_divider;

/* Aligned to 16 bytes. NULL for 0 bytes, and over no memory. */
static inline void *take_scratch(scratch_divider *divider, int64_t bytes) {
    char *part = divider->memory && bytes > 0 ? divider->memory + divider->used : NULL;
    divider->used += round_up(bytes, 16);
    return part;
}
