/* Attention over a cache of keys and values, for inference. */
#ifndef TURBOFAN_KVCACHE_H
#define TURBOFAN_KVCACHE_H

#include "attention.h"

enum { TFAN_KVCACHE_MAX_DIM = 256 };

/* Where a batch's sequences lie in the cache. The arrays are optional, and on the call's device.
 *
 * Sequence b has the positions from starts[b] up to ends[b] + seq_new of the slot slots[b]. With a
 * table, position i of slot s is row i % page_rows of the page table[s][i / page_rows]. Without
 * one, it is row i of page s.
 *
 * The CPU refuses values that are out of range. A GPU cannot without a wait: it stays within the
 * tensors, and that sequence's results are NaN. It appends nothing to a sequence that does not fit,
 * and nothing to a page that does not exist. */
typedef struct {
    int64_t pages, page_rows;
    const int32_t *ends;   /* [batch]; by default, all that a slot holds */
    const int32_t *starts; /* [batch]; by default 0 */
    const int32_t *slots;  /* [batch]; by default b. Those that are appended to must differ */
    const int32_t *table;  /* [table_rows, table_width], dense. Only entries in use are read */
    int64_t table_rows, table_width;
    bool is_paged; /* there is a table, though it may be empty */
} tfan_kvcache_layout;

/* Turns the first 2 * pairs features of the new keys and of the queries, as tfan_rope does. A new
 * key takes the row of its position. Query i takes row ends[b] + i if the call is causal or has a
 * window, and otherwise row ends[b]. */
typedef struct {
    const void *cos, *sin; /* [rows, pairs], dense */
    int64_t rows, pairs;   /* no pairs for no rotation */
    tfan_dtype dtype;
    bool interleaved;
} tfan_kvcache_rotation;

/* Fields that tfan_attn_params has too mean the same there. */
typedef struct {
    tfan_attn_tensor q;       /* [batch, seq_q, heads, dim] */
    tfan_attn_tensor k_cache; /* [pages, page_rows, kv_heads, dim] */
    tfan_attn_tensor v_cache; /* [pages, page_rows, kv_heads, dim_v] */
    tfan_attn_tensor k, v;    /* [batch, seq_new, kv_heads, dim or dim_v]: the new ones */
    tfan_attn_tensor out;     /* [batch, seq_q, heads, dim_v] */
    float *lse;               /* [batch, heads, seq_q], dense */
    int64_t batch, seq_q, seq_new, heads, kv_heads, dim, dim_v;
    tfan_dtype dtype;
    tfan_kvcache_layout layout;
    tfan_kvcache_rotation rotation;

    float scale, softcap;
    bool causal;
    int64_t reach_left, reach_right;
    const float *slopes;
    int64_t slopes_batch_stride;
    const float *sink;

    /* The most parts in which a GPU takes one sequence's keys; 0 for no limit. With 1, a sequence's
     * results have the same bits in any batch. */
    int64_t max_splits;
} tfan_kvcache_params;

/* Refuses the values of the layout that a GPU would not. Its arrays must be in host memory, and no
 * other pointer is looked at. */
TFAN_API tfan_status tfan_kvcache_check_layout(const tfan_kvcache_params *p);

/* Writes k and v to the caches, and then attends. It leaves `ends` as it is. */
TFAN_API tfan_status tfan_kvcache_attend_workspace(const tfan_kvcache_params *p,
                                                   const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_kvcache_attend(const tfan_kvcache_params *p, const tfan_device *device,
                                         tfan_workspace workspace);

#endif
