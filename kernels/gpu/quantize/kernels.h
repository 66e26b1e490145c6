/* What the launcher and the quantisers' kernels agree on. */
#pragma once

#include "gpu/common/staged_tile.h"
#include "shared/bands.h"

enum {
    HISTORY_THREADS = 256,
    DEQUANT_PACKETS = 4, /* of 16 bytes, that a thread writes */
};

typedef struct {
    quantize_job job;
    /* Tiles are numbered down the columns of a band of 2^band_log2 rows of tiles, band by band. The
     * last band may reach past the last row. */
    uint32_t tiles, tiles_across;
    int band_log2;
    uint64_t inverse_across; /* 2^63 / tiles_across, rounded up */
    bool in_packets;         /* x's rows are dense and start on multiples of 16 bytes */
} quantize_args;

typedef struct {
    grouped_job job;
    bool measures;   /* this pass raises the maxima, and writes no copy */
    bool in_packets; /* x's rows are dense, and start and end on multiples of 16 bytes */
    uint32_t tiles_across;
} quantize_groups_args;

typedef struct {
    dequantize_job job;
    scale_map map;
    bool in_packets; /* a packet's codes are aligned, and share a scale */
} dequantize_args;

/* By x's dtype. The last three take staged_bytes() of shared memory. */
EXTERN_C const void *const tensor_amax_kernels[3];
EXTERN_C const void *const line_amax_kernels[3];
EXTERN_C const void *const quantize_fp8_kernels[3];
EXTERN_C const void *const finish_delayed_kernels[3];    /* none for fp32 */
EXTERN_C const void *const quantize_mxfp4_kernels[3][2]; /* and by whether it has a seed */

/* By x's dtype. A block has a thread for each line, and a whole tile of shared memory. */
EXTERN_C const void *const quantize_groups_kernels[3];

/* By y's dtype and the format. */
EXTERN_C const void *const dequantize_kernels[3][TFAN_E2M1 + 1];

/* These take the API's params. */
EXTERN_C const void *const predict_amaxes_kernel;
EXTERN_C const void *const record_amaxes_kernel;
