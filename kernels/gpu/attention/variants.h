/* How a main attention kernel is named, and what it is told about a call's options. */
#pragma once

#include "shared/dropout.h"
#include "tile_order.h"

/* A variant is named by its head dim for q and k: 64, 128, 192, 256 or 512. */
#define VALUE_DIM(dim) ((dim) == 192 ? 128 : (dim))

/* Every kind of variant takes bands, lengths, packing and sinks. A general one takes attn_options
 * too. An FP8 one reads fp8_tiles. A 2-CTA cluster shares a plain backward's key tile. A short
 * one is a general one with the smallest tiles, and takes only a pack's short sequences. */
typedef enum { KIND_PLAIN, KIND_GENERAL, KIND_FP8, KIND_CLUSTER, KIND_SHORT } variant_kind;

/* A variant serves head dims up to its own, padded with zeros. */
typedef struct {
    tfan_dtype dtype;
    int dim;
    variant_kind kind;
    int query_tile, key_tile;
    int threads, shared_bytes;
    const void *kernel;
} attn_variant;

/* For 32 neighbouring tiles of a mask, a bit each: whether it shows some key, and whether it hides
 * some. */
typedef struct __attribute__((aligned(8))) {
    uint32_t shown, holed;
} mark_word;

/* A line of words runs along the key tiles of one query tile, or the other way round. */
typedef struct {
    mark_word *words;                  /* NULL without a mask */
    int64_t batch_stride, head_stride; /* in words; 0 where the mask is broadcast */
    int line_words;
} tile_marks;

/* What only the general variants take. Factors are for scores in base 2. */
typedef struct {
    tfan_attn_matrix mask, bias;
    const float *slopes;
    int64_t slopes_batch_stride;
    const int32_t *shifts; /* the batch's */
    const int64_t *seeds;  /* NULL without dropout */
    dropout_rule dropout;
    int heads;
    float bias_factor;     /* positive */
    float cap_in, cap_out; /* a capped score is cap_out * tanh(cap_in * q.k); 0 for no cap */
    bool changes_scores;   /* by a cap, a bias or slopes */
    bool bias_is_staged;   /* it has q's dtype, and rows that are dense and 16-byte aligned */
    bool mask_is_aligned;  /* its rows are dense and 16-byte aligned */
} attn_options;
