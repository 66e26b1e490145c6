/* Reads and moves an amax history. Each kernel is one block. */
#include "gpu/common/packet.cuh"
#include "kernels.h"
#include "shared/quantize_history.h"

static __global__ void __launch_bounds__(HISTORY_THREADS)
    predict_amaxes( KERNEL_ARGS(tfan_amax_predict_params) p) {
    __shared__ history_summary shares[HISTORY_THREADS];
    __shared__ unsigned long long best_fit;
    const int thread = (int)threadIdx.x;
    history_summary mine = summary_of_amaxes(&p, thread, HISTORY_THREADS);
    for (int sample = thread; sample < KEY_SAMPLES; sample += HISTORY_THREADS)
        for (int row = 0; row < GRADIENT_ROW; row++)
            if (has_samples(&p, row))
                add_sample(&mine, row, sample,
                           load_element(sample_of(&p, row, sample), p.operands[row].dtype, 0));
    if (thread == 0) best_fit = 0;
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the block has HISTORY_THREADS threads. */
    shares[thread] = mine;
    for (int half = HISTORY_THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (thread < half) merge_summary(&shares[thread], &shares[thread + half]);
    }
    __syncthreads();
    for (int slot = thread; slot < LOG_SLOTS; slot += HISTORY_THREADS) {
        const unsigned long long fit = fit_of_slot(&p, key_of(&p, &shares[0]), slot);
        if (fit) atomicMax(&best_fit, fit);
    }
    __syncthreads();
    if (thread == 0) write_prediction(&p, &shares[0], slot_of_fit(best_fit));
}

static __global__ void __launch_bounds__(HISTORY_THREADS)
    record_amaxes( KERNEL_ARGS(tfan_amax_record_params) p) {
    const record_plan plan = plan_record(&p);
    for (int64_t end = HISTORY_ROWS * (1 + p.history.length); end > 0; end -= HISTORY_THREADS) {
        const int64_t index = end - 1 - threadIdx.x;
        const float entry = index >= 0 ? recorded_entry(&p, &plan, index) : 0;
        __syncthreads();
        if (index >= 0) p.history.state[index] = entry;
    }
    if (threadIdx.x == 0) log_backward(&p, &plan);
}

const void *const predict_amaxes_kernel = (const void *)predict_amaxes;
const void *const record_amaxes_kernel = (const void *)record_amaxes;
