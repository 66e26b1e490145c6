/* Chooses a row kernel, lays its teams out over a grid, and launches it. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/rows/kernels.h"

typedef struct {
    const row_variant *variants;
    int key;
    tfan_dtype dtype;                       /* of which a packet has 16 bytes */
    const tfan_row_shape *shapes[ROW_JOBS]; /* the second may be NULL */
    bool in_packets;                        /* every operand suits a resident kernel */
    bool persistent;                        /* teams loop over rows, and hold two operands */
    bool prefers_large_blocks;  /* the kernel is slower in a cluster than in one large block */
    bool prefers_many_elements; /* and so may leave more of them idle */
    /* For each job, an operand worth asking L2 for in advance, or NULL. A persistent kernel may
     * have a second. */
    const tfan_rows *prefetched[ROW_JOBS], *also_prefetched[ROW_JOBS];
    bool reads_more; /* a persistent kernel has the bytes of a third matrix in flight too */
    tfan_accumulation accumulation[ROW_JOBS]; /* of each job's sums down the columns */
} row_request;

/* Whether an operand can be moved in the packets of a request for `dtype`. Absent ones can. */
bool rows_in_packets(const tfan_rows *rows, tfan_dtype dtype);
bool mask_in_packets(const tfan_rows *mask, tfan_dtype dtype);
bool vector_in_packets(const tfan_vector *vector, tfan_dtype dtype);

/* `plans` lies in `args`, and gets each job's. */
tfan_status launch_rows(const row_request *request, const void *args, row_plan *plans,
                        const tfan_device *device);

/* The same for a persistent kernel, and then the one that adds up its partial sums. `partials` lies
 * in `args` too. The caller puts each wanted result there, and this replaces it by its scratch. */
tfan_status launch_rows_and_sum(const row_request *request, const void *args, row_plan *plans,
                                row_partials partials, const tfan_device *device, scratch memory);

/* For any other kernel's partial sums. It counts their `blocks`, and skips those without a result.
 */
tfan_status add_up_partials(partial_sum_args sums, const tfan_device *device);

/* For launchers that look at a plan before they launch. */
typedef struct {
    gpu_launch launch; /* all but `args` */
    row_plan plan[ROW_JOBS];
    bool streaming;
} row_launch;

tfan_status plan_rows(const row_request *request, const tfan_device *device, row_launch *result);

/* The table's first kernel for `key`. */
const void *first_kernel(const row_variant *variants, int key);
