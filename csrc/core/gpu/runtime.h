/* The host's side of the GPU runtime: device facts and launches. No other launcher names a vendor.
 */
#pragma once

#include "core/scratch.h"
#include "gpu/sm90/hardware.h"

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

/* As runs_on_gpu, for the launchers in folders named sm90. */
#ifdef TFAN_SM90
#define runs_on_sm90(facts) ((facts)->capability == 90)
#else
#define runs_on_sm90(facts) false
#endif

typedef struct {
    const void *kernel;
    const void *args; /* the kernel's one parameter, a struct */
    int64_t blocks;
    int threads;
    int shared_bytes;
    int cluster; /* 0 or 1 for none */
    /* Programmatic dependent launch: the kernel may start before the one ahead of it has ended, and
     * calls pdl_wait() before it touches what that one uses. Ignored where the device cannot do
     * that. */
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

enum { TENSOR_MAP_MAX_RANK = 5 };

/* A tensor as TMA sees it, and the box that one copy moves. Dimensions go from the innermost, which
 * is dense, outwards, and are counted in elements. Reads outside the tensor give zeros. */
typedef struct {
    void *data;        /* aligned to 16 bytes, as the strides are */
    int element_bytes; /* 1, 2 or 4 */
    int rank;
    int64_t sizes[TENSOR_MAP_MAX_RANK];
    int64_t strides[TENSOR_MAP_MAX_RANK - 1]; /* of dimension 1 and later */
    int box[TENSOR_MAP_MAX_RANK];
    int swizzle_bytes; /* in shared memory: 0 for none, or 32, 64 or 128, which a box's row fills */
    bool reads_ahead;  /* L2 fetches 256 bytes at a time, rather than 128 */
    bool is_summed;    /* it takes reductions, in this dtype */
    tfan_dtype dtype;
} tensor_map_spec;

/* From sm_90 on. */
tfan_status gpu_encode_tensor_map(tensor_map *map, const tensor_map_spec *spec);
