/* Rotary position embeddings. */
#ifndef TURBOFAN_ROPE_H
#define TURBOFAN_ROPE_H

#include "rows.h"

/* Where pair i of the r turned features lies. */
typedef enum {
    TFAN_ROPE_HALVES,             /* (i, i + r / 2) */
    TFAN_ROPE_ADJACENT,           /* (2i, 2i + 1) */
    TFAN_ROPE_ADJACENT_TO_HALVES, /* adjacent in x, and halves in y, as in DeepSeek's MLA */
} tfan_rope_pairs;

/* [batch, rows, columns]. Here and below, strides count elements and may be 0. */
typedef struct {
    const void *data;
    int64_t stride[3];
} tfan_rope_table;

/* [batch, entries] of int32 or int64. */
typedef struct {
    const void *data;
    bool is_int64;
    int64_t stride[2];
} tfan_rope_indices;

/* The row at which each of several packed sequences starts. */
typedef enum {
    TFAN_ROPE_RESTART,           /* row 0 */
    TFAN_ROPE_CONTINUE,          /* its offset */
    TFAN_ROPE_CONTINUE_IF_WHOLE, /* its offset if the last offset is the number of rows, or else 0
                                  */
} tfan_rope_start;

/* Sequences that are packed in a batch of 1. Under context parallelism each is cut in 2 * ranks
 * chunks, and the tokens here are chunks `rank` and 2 * ranks - 1 - rank of each. Padding may lie
 * past the last sequence or the table's end, and takes the nearest row. */
typedef struct {
    tfan_rope_indices offsets; /* [1, sequences + 1], of the whole sequences, rising from 0 */
    int64_t sequences;
    int rank, ranks; /* both 0 for no context parallelism */
    tfan_rope_start start;
} tfan_rope_packing;

/* Turns features `first` to first + features - 1 of a head: (a, b) becomes (a cos - b sin,
 * b cos + a sin). Both numbers are even. With no features, no table is needed.
 *
 * Token s of a batch entry takes row s of the tables, unless `positions` or `packing` is given. A
 * position that is no row is refused on the CPU. On a GPU its turned features become NaN. */
typedef struct {
    int64_t first, features;
    tfan_rope_pairs pairs;
    tfan_dtype dtype; /* of the tables */
    int64_t rows;
    tfan_rope_table cos, sin; /* with a column for each pair */
    tfan_rope_table angles; /* in their place: radians, with a column for each turned one of y's */
    float scale;            /* multiplies the cosines and sines of `angles` */
    tfan_rope_indices positions; /* [batch, length] */
    tfan_rope_packing packing;
} tfan_rotation;

/* [batch, length, groups, group_heads, dim], where the last is dense. */
typedef struct {
    void *data;
    int64_t stride[4];
} tfan_heads;

/* The forward reads x and writes y. The backward reads dy, and x if there is a norm, and writes
 * whichever of dx and dweight is given. No result may overlap another operand. */
typedef struct {
    int64_t groups, group_heads; /* either is 0 for a part that is absent */
    tfan_heads x, y, dy, dx;
    tfan_vector weight, dweight; /* [dim]; both optional, and only with a norm */
} tfan_rope_part;

enum { TFAN_ROPE_Q, TFAN_ROPE_K, TFAN_ROPE_V, TFAN_ROPE_PARTS };
enum { TFAN_ROPE_MAX_DIM = 4096, TFAN_ROPE_MAX_HEADS = 1 << 24 };

/* One launch turns q and k, and copies v, so it can also split a fused projection or join its
 * gradient. With `normed`, each head of q and k first goes through RMSNorm (norm.h). All is in
 * fp32 and rounded once; what is neither normed nor turned keeps its bits.
 *
 * A call that has any elements has fewer than 2^31 tokens, and keeps to the two limits above. */
typedef struct {
    int64_t batch, length, dim;
    tfan_dtype dtype; /* of all heads */
    tfan_rotation rotation;
    bool normed, zero_centered;
    float eps;
    tfan_rope_part parts[TFAN_ROPE_PARTS];
    tfan_accumulation accumulation; /* of each dweight */
} tfan_rope_params;

TFAN_API tfan_status tfan_rope_fwd(const tfan_rope_params *p, const tfan_device *device);

/* Weight gradients are the same bits on every run on one model of device. */
TFAN_API tfan_status tfan_rope_bwd_workspace(const tfan_rope_params *p, const tfan_device *device,
                                             size_t *bytes);
TFAN_API tfan_status tfan_rope_bwd(const tfan_rope_params *p, const tfan_device *device,
                                   tfan_workspace workspace);

#endif
