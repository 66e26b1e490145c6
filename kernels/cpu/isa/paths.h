/* The CPU's paths: the same kernels for several instruction sets, of which each call picks one. */
#pragma once

#include "cpu/attention/score_tile.h"
#include "cpu/common/tasks.h"
#include "products.h"
#include "turbofan/norm.h"

/* What norm_bwd_task works on. */
typedef struct {
    const tfan_norm_bwd_params *p;
    int64_t tasks;
    double *dweight, *dbias; /* [tasks, cols] partial sums, or NULL */
} norm_bwd_job;

/* vector/kernels.h, as one path_*.c compiles it. The headers there say what each function does. */
typedef struct {
    void (*widen)(float *to, const void *from, tfan_dtype dtype, int64_t count);
    void (*narrow)(void *to, tfan_dtype dtype, const float *from, int64_t count);
    float (*dot)(const float *a, const float *b, int64_t count);

    void (*product)(const tile_product *product);
    void (*transpose)(float *to, int64_t to_pitch, const float *from, int64_t from_pitch, int rows,
                      int columns);
    void (*advance_softmax)(const score_tile *tile, running_softmax *softmax, float *out, int dim);
    void (*recompute_weights)(const score_tile *tile, const float *lse,
                              const score_gradient *gradient);

    void (*norm_fwd_row)(const void *params, int64_t row);
    task_fn norm_bwd_task;
} vector_kernels;

typedef struct {
    const vector_kernels *vectors;
    const pair_kernels *pairs; /* for attention in bfloat16; NULL to widen that to fp32 */
} cpu_path;

/* A CPU that runs one path runs those before it. */
typedef enum { PORTABLE, AVX2, AVX512, AVX512_BF16, AMX, PATH_COUNT } path_number;

#define PATH_VARIABLE "TURBOFAN_CPU_PATH"

const char *path_name(path_number number);

/* The last path that this CPU, its operating system and this build allow. */
path_number best_path(void);

/* The path that a value of PATH_VARIABLE names: the fastest for NULL or "", PATH_COUNT for none. */
path_number named_path(const char *name);

/* The path that PATH_VARIABLE asks for. The caller has checked that it can run. */
path_number chosen_number(void);
cpu_path chosen_path(void);

extern const vector_kernels portable_kernels;

/* Older compilers lack some of the instructions. */
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define X86_PATHS
#define AVX2_SETS "avx2,fma,f16c"
#define AVX512_SETS "avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"

extern const vector_kernels avx2_kernels, avx512_kernels;
extern const pair_kernels avx512_bf16_kernels, amx_kernels;

/* Functions between these two may use the instruction sets that the string lists. */
#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(sets)                                                                         \
    PRAGMA(clang attribute push(__attribute__((target(sets))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(sets) PRAGMA(GCC push_options) PRAGMA(GCC target(sets))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
#endif
