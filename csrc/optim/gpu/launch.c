#include "launch.h"

enum { FEW_CHUNKS = 1 << 14, CHUNK_PARTS = 8 };

static tfan_status run_blocks(const void *kernel, const void *args, int64_t blocks,
                              const tfan_device *device) {
    gpu_facts facts = {0};
    TRY(gpu_select(device, &facts));
    const gpu_launch launch = {
        .kernel = kernel, .args = args, .blocks = blocks, .threads = OPTIM_THREADS, .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status scan_gradients_gpu(const scan_args *a, const tfan_device *device) {
    TRY(run_blocks(scan_chunks_kernel, a, a->list.chunks, device));
    return run_blocks(sum_chunks_kernel, a, a->sum_of_squares || a->zeros, device);
}

tfan_status adamw_gpu(const adamw_args *a, const tfan_device *device) {
    TRY(run_blocks(count_steps_kernel, a, ceil_div(a->list.count, OPTIM_THREADS), device));
    /* A whole chunk takes a block so long that a short list would spend much of its time in the
     * last wave. */
    adamw_args parted = *a;
    parted.parts = a->list.chunks < FEW_CHUNKS ? CHUNK_PARTS : 1;
    return run_blocks(a->has_16_bit_state ? update_16_bit_chunks_kernel : update_chunks_kernel,
                      &parted, (int64_t)a->list.chunks * parted.parts, device);
}

tfan_status copy_state_gpu(const tfan_copy_state_params *p, const tfan_device *device) {
    return run_blocks(copy_state_kernel, p, ceil_div(p->elements, OPTIM_TILE), device);
}
