/* Plain C for each path. A clone of a task is all that it calls, compiled for one instruction set.
 * No product is fused with a sum and no sum is reordered, so every clone gives the same bits. */
#pragma once

#include "paths.h"

#define CLONE(name, sets, parameters, call)                                                        \
    __attribute__((flatten, target(sets))) static void name parameters { call; }

/* Unoptimised code has no vectors to widen. */
#if defined(X86_PATHS) && defined(__OPTIMIZE__)
#define CLONES(name, parameters, call)                                                             \
    CLONE(name##_avx2, AVX2_SETS, parameters, call)                                                \
    CLONE(name##_avx512, AVX512_SETS, parameters, call)
#define CHOSEN_CLONE(name)                                                                         \
    (chosen_number() >= AVX512 ? name##_avx512 : chosen_number() == AVX2 ? name##_avx2 : (name))
#else
#define CLONES(name, parameters, call)
#define CHOSEN_CLONE(name) name
#endif

/* These follow the definition of a function for run_rows(), or of a task_fn. */
#define ROW_CLONES(name) CLONES(name, (const void *job, int64_t row), name(job, row))
#define TASK_CLONES(name)                                                                          \
    CLONES(name, (const void *job, int64_t task, int worker), name(job, task, worker))
