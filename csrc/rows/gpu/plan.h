/* Chooses a row kernel and lays its teams out over a grid. */
#pragma once

#include "core/gpu/runtime.h"
#include "gpu/rows/kernels.h"

typedef struct {
    const row_variant *variants;
    row_kind kind;
    const tfan_row_shape *shapes[2]; /* the second may be NULL */
    bool in_packets;                 /* every operand suits a resident kernel */
    bool persistent;                 /* teams loop over rows and keep partial sums */
    bool adds_residual;              /* and so is slower in a cluster than in one large block */
    /* For each job, an operand worth asking L2 for in advance, or NULL. Kernels that read more
     * matrices have enough bytes in flight without. */
    const tfan_rows *prefetched[2];
} row_request;

typedef struct {
    gpu_launch launch; /* all but `args` */
    row_plan plan[2];
    bool streaming;
} row_launch;

tfan_status plan_rows(const row_request *request, const tfan_device *device, row_launch *result);

/* The table's first kernel for `kind`. */
const void *kernel_of_kind(const row_variant *variants, row_kind kind);

/* Whether an operand can be moved in the packets of a kernel for `activations`. Absent ones can. */
bool rows_in_packets(const tfan_rows *rows, tfan_dtype activations);
bool mask_in_packets(const tfan_rows *mask, tfan_dtype activations);
bool vector_in_packets(const tfan_vector *vector, tfan_dtype activations);
