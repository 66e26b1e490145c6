/* Sizes the loss's blocks, of which each row of logits gets one. */
#include "launch.h"

#include "core/gpu/runtime.h"
#include "gpu/loss/kernels.h"

enum {
    /* With fewer, the reduction at a row's end costs as much as the row. */
    THREAD_PACKETS = 4 * LOSS_BATCH,
    /* An SM holds two such blocks, which fill each other's gaps. */
    USUAL_THREADS = LOSS_MAX_THREADS / 2,
    /* The largest block has an SM to itself. More would leave L1 too small for loads in flight. */
    LARGE_STASH_BYTES = 192 << 10,
    SMALL_STASH_BYTES = 46 << 10,
    STATIC_SHARED_BYTES = 2 << 10,
};

static int64_t packets_of(const tfan_row_shape *shape, const tfan_rows *rows) {
    return shape->cols / packet_elements(rows->dtype);
}

static int row_threads(int64_t packets, int most, const gpu_facts *facts) {
    int threads = facts->lanes;
    while (threads < most && threads * THREAD_PACKETS < packets) threads *= 2;
    return threads;
}

tfan_status loss_fwd_gpu(const tfan_loss_fwd_params *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const int64_t packets = packets_of(&p->shape, &p->logits);
    const bool stashes = p->dlogits.data;
    const int threads = row_threads(packets, stashes ? LOSS_MAX_THREADS : USUAL_THREADS, &facts);
    /* A size above 48 KB is a setting of the kernel, which other threads and graphs share. */
    const int64_t stash = threads == LOSS_MAX_THREADS
                              ? min_i64(LARGE_STASH_BYTES, facts.shared_bytes - STATIC_SHARED_BYTES)
                              : min_i64(SMALL_STASH_BYTES, 16 * packets);
    const loss_fwd_args args = {*p, stashes ? (int)(stash / 16) : 0};
    return gpu_run(&(gpu_launch){.kernel = loss_fwd_kernels[p->logits.dtype],
                                 .args = &args,
                                 .blocks = p->shape.rows,
                                 .threads = threads,
                                 .shared_bytes = 16 * args.stashed,
                                 .pdl = true},
                   device);
}

tfan_status loss_bwd_gpu(const tfan_loss_bwd_params *p, const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const int64_t packets = packets_of(&p->shape, &p->logits);
    int threads = row_threads(packets, USUAL_THREADS, &facts);
    /* Rows too few to fill the GPU take more. In a forward that would change a row's last bits. */
    while (threads < LOSS_MAX_THREADS && threads * LOSS_BATCH < packets &&
           p->shape.rows * threads <= (int64_t)facts.sms * USUAL_THREADS)
        threads *= 2;
    return gpu_run(&(gpu_launch){.kernel = loss_bwd_kernels[p->logits.dtype],
                                 .args = p,
                                 .blocks = p->shape.rows,
                                 .threads = threads,
                                 .pdl = true},
                   device);
}

static tfan_status run_over_tokens(const void *kernel, const void *args, int64_t blocks,
                                   const tfan_device *device) {
    gpu_facts facts;
    TRY(gpu_select(device, &facts));
    const gpu_launch launch = {
        .kernel = kernel, .args = args, .blocks = blocks, .threads = LOSS_MAX_THREADS, .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status loss_merge_gpu(const tfan_loss_merge_params *p, const tfan_device *device) {
    return run_over_tokens(loss_merge_kernel, p, ceil_div(p->rows, LOSS_MAX_THREADS), device);
}

tfan_status loss_reduce_gpu(const tfan_loss_reduce_params *p, const tfan_device *device) {
    return run_over_tokens(loss_reduce_kernel, p, 1, device);
}
