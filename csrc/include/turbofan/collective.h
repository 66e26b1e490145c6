/* Norms fused with collectives. */
#ifndef TURBOFAN_COLLECTIVE_H
#define TURBOFAN_COLLECTIVE_H

#include "norm.h"
#include "quantize.h"
#include "rows.h"
#include "usp.h"

enum { TFAN_MAX_PEERS = 16 };

/* Ranks whose GPUs can write to each other's memory. All make the same calls on it, with the same
 * sizes and dtypes, and each rank's calls must run one after another. A kernel that waits too long
 * for a rank, or meets it in a different call, prints that rank's number and traps. */
typedef struct {
    int rank, ranks;
    /* Each rank's buffer, as this GPU addresses it: tfan_peer_buffer_bytes(max_bytes) bytes,
     * aligned to 16, that were all zero before any rank's first call. */
    void *buffers[TFAN_MAX_PEERS];
    int64_t max_bytes; /* of a call's whole [rows, cols] matrix; the same on all ranks */
    int processors;    /* SMs that a kernel may fill; the same on all ranks */
    double timeout_seconds;
} tfan_peers;

/* A norm's result, rounded to its dtype and then quantised as by TFAN_PER_BLOCK. */
typedef struct {
    void *data;    /* dense, aligned to 16 bytes; NULL for none */
    float *scales; /* that of row r and block b is at r + b * scale_stride */
    int64_t scale_stride;
    tfan_format format; /* TFAN_E4M3 or TFAN_E4M3_FNUZ */
} tfan_block_fp8;

/* Which rows a rank holds. x always has all of them. */
typedef enum {
    TFAN_ALL_REDUCE,         /* all rows of everything */
    TFAN_SCATTERED_RESIDUAL, /* its share of residual and sum, and all rows of y */
    TFAN_REDUCE_SCATTER,     /* its share of everything */
} tfan_reduction;

/* Adds up the ranks' x in fp32, in the order of their numbers, and rounds that to x's dtype; adds
 * add_in and rounds again; and then does as tfan_norm_fwd does with a residual. Here and in
 * tfan_gather_norm_params, rows are not folded, and every row and weight starts at a multiple of 16
 * bytes. */
typedef struct {
    tfan_norm norm; /* an RMSNorm, with the shape of x */
    tfan_reduction reduction;
    tfan_rows x;
    tfan_rows add_in;   /* optional, TFAN_REDUCE_SCATTER only; x's dtype */
    tfan_rows residual; /* optional; sum's dtype */
    tfan_rows sum;      /* result, in x's dtype or fp32; set its dtype even if it has no rows */
    tfan_rows y;        /* result in x's dtype; optional */
    tfan_rows own_y;    /* the rank's share of y; optional, not with TFAN_REDUCE_SCATTER */
    tfan_block_fp8 quantized_y;
} tfan_reduce_norm_params;

/* Gathers the ranks' shares of a matrix whose columns are [q | kv | the rest], and normalises q and
 * kv, each on its own. All operands have x's dtype. */
typedef struct {
    int64_t rows, cols;        /* of the whole matrix */
    tfan_norm q_norm, kv_norm; /* RMSNorms, of whose shapes only `cols` is read */
    tfan_rows x;               /* the rank's share */
    tfan_rows gathered;        /* result: the matrix, with its kv columns normalised */
    tfan_rows q;               /* result: the q columns, normalised; optional */
    tfan_rows raw_kv;          /* result: the kv columns as they came; optional */
    tfan_block_fp8 quantized_q;
} tfan_gather_norm_params;

/* Rows are dealt out in order: rows / ranks each, and one more to the first rows % ranks. All zeros
 * for a rank that is not from 0 to ranks - 1. */
TFAN_API tfan_range tfan_share_of(int64_t rows, int rank, int ranks);

/* For a max_bytes from 1 to 2^34. */
TFAN_API tfan_status tfan_peer_buffer_bytes(int64_t max_bytes, size_t *bytes);
TFAN_API tfan_status tfan_check_peers(const tfan_peers *peers);

/* Whether `reduction` is a tfan_reduction that takes these optional operands. */
TFAN_API tfan_status tfan_check_reduction(int64_t reduction, bool has_add_in, bool has_own_y);

/* Whether a call is within max_bytes, with widths that are multiples of 8 and rows of at most 16384
 * elements. Only sizes and x's dtype are read, so all ranks get the same answer. Any other call is
 * TFAN_UNSUPPORTED: run a library's collective, and then tfan_norm_fwd. */
TFAN_API bool tfan_reduce_norm_fits(const tfan_reduce_norm_params *p, const tfan_peers *peers);
TFAN_API bool tfan_gather_norm_fits(const tfan_gather_norm_params *p, const tfan_peers *peers);

/* Each is one kernel, and only for GPUs. */
TFAN_API tfan_status tfan_reduce_norm(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                                      const tfan_device *device);
TFAN_API tfan_status tfan_gather_norm(const tfan_gather_norm_params *p, const tfan_peers *peers,
                                      const tfan_device *device);

#endif
