/* Describes softmax's calls to the row planner. */
#include "launch.h"

#include "gpu/softmax/kernels.h"
#include "rows/gpu/plan.h"

tfan_status softmax_fwd_gpu(const tfan_softmax_fwd_params *p, const tfan_device *device) {
    const tfan_dtype dtype = p->x.dtype;
    const row_request request = {
        .variants = softmax_fwd_variants,
        .key = (int)dtype,
        .dtype = dtype,
        .shapes = {&p->shape},
        .in_packets = rows_in_packets(&p->x, dtype) && rows_in_packets(&p->y, dtype) &&
                      rows_in_packets(&p->bias, dtype) && mask_in_packets(&p->mask, dtype),
        .prefetched = {!p->bias.data && !p->mask.data && p->causal_rows == 0 ? &p->x : NULL}};
    softmax_fwd_args args = {.p = *p};
    return launch_rows(&request, &args, &args.plan, device);
}

tfan_status softmax_bwd_gpu(const tfan_softmax_bwd_params *p, const tfan_device *device) {
    const tfan_dtype dtype = p->y.dtype;
    const row_request request = {
        .variants = softmax_bwd_variants,
        .key = (int)dtype,
        .dtype = dtype,
        .shapes = {&p->shape},
        .in_packets = rows_in_packets(&p->y, dtype) && rows_in_packets(&p->dy, dtype) &&
                      rows_in_packets(&p->dx, dtype) && rows_in_packets(&p->dlogits, dtype)};
    softmax_bwd_args args = {.p = *p};
    return launch_rows(&request, &args, &args.plan, device);
}
