/* The host's side of the GPU runtime: device facts and launches. No other launcher names a vendor.
 */
#pragma once

#include "core/status.h"

typedef struct {
    int sms; /* streaming multiprocessors (compute units on AMD) that the call's stream may use */
    int all_sms;      /* more, if that stream is a green context's */
    int lanes;        /* threads in a warp (a wavefront on AMD) */
    int capability;   /* 10 * major + minor on NVIDIA's GPUs, and 0 on AMD's */
    int max_cluster;  /* blocks that can exchange data through shared memory; 1 for none */
    int shared_bytes; /* that one block can have */
    int bytes_per_us; /* the memory's peak rate */
    bool dependent_launch;
} gpu_facts;

typedef struct {
    const void *kernel;
    const void *args; /* the kernel's one parameter, a struct */
    int64_t blocks;
    int threads;
    int shared_bytes;
    int cluster; /* 0 or 1 for none */
    /* The kernel may start before the one ahead of it has ended, and calls
     * pdl_wait() before it touches memory. Ignored where the device cannot do that.
     */
    bool pdl;
} gpu_launch;

/* Makes the GPU current on this thread, unless one of its contexts is. Fails if this build has no
 * code for it. SMs may be busy with other work, so a block may wait only for blocks that are
 * known to have started. */
tfan_status gpu_select(const tfan_device *device, gpu_facts *facts);

tfan_status gpu_run(const gpu_launch *launch, const tfan_device *device);

/* How many blocks of `launch` the stream's SMs hold at once. */
tfan_status gpu_resident_blocks(const gpu_launch *launch, const tfan_device *device, int *blocks);

tfan_status gpu_zero(void *data, size_t bytes, const tfan_device *device);

/* Fills a CUtensorMap for 16-bit elements with the 128-byte swizzle. Its dimensions are columns,
 * which are dense, rows, heads and batch. A box has 64 columns of `box_rows` rows, for each of
 * `box_heads` heads. */
tfan_status gpu_encode_tile_map(void *map, void *data, const int64_t sizes[4],
                                const int64_t strides[3], int box_rows, int box_heads);
