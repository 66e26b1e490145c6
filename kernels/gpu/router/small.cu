/* The kernels on either side of routing: the gating product's factors, and the balancing loss. */
#include "gpu/common/reduce.cuh"
#include "kernels.h"
#include "shared/router_balance.h"

static __global__ void __launch_bounds__(ROUTE_THREADS) balance_loss(
    KERNEL_ARGS(tfan_balance_params) p) {
    pdl_wait();
    pdl_launch_dependents();
    float totals[BALANCE_TOTALS] = {};
    add_balance_totals(&p, (int)threadIdx.x, ROUTE_THREADS, totals);
    reduce_block<SUM, ROUTE_THREADS>(totals);
    finish_balance(&p, (int)threadIdx.x, ROUTE_THREADS, totals);
}

template <tfan_dtype T> DEVICE_FN uint32_t parts_of(float value) {
    return pack_pair<T>(value, value - low_of_pair<T>(pack_pair<T>(value, 0)));
}

static __global__ void __launch_bounds__(ROUTE_THREADS)
    gating_factors(KERNEL_ARGS(tfan_gating_factors_params) p) {
    const int64_t first = (int64_t)blockIdx.x * (FACTORS_BATCH * ROUTE_THREADS) + threadIdx.x;
    const int64_t logits = p.tokens * p.experts, weights = p.doubled ? p.experts * p.features : 0;
    pdl_wait();
    pdl_launch_dependents();

    float dlogits[FACTORS_BATCH];
    uint16_t weight[FACTORS_BATCH];
    UNROLL for (int i = 0; i < FACTORS_BATCH; i++) {
        const int64_t at = first + i * ROUTE_THREADS;
        dlogits[i] = at < logits ? p.dlogits[at] : 0;
        weight[i] = at < weights ? ((const uint16_t *)p.weight)[at] : 0;
    }
    UNROLL for (int i = 0; i < FACTORS_BATCH; i++) {
        const int64_t at = first + i * ROUTE_THREADS;
        if (at < logits)
            ((uint32_t *)p.parts)[at] = p.dtype == TFAN_BF16 ? parts_of<TFAN_BF16>(dlogits[i])
                                                             : parts_of<TFAN_F16>(dlogits[i]);
        if (at >= weights) continue;
        uint16_t *to = (uint16_t *)p.doubled + at + at / p.features * p.features;
        to[0] = to[p.features] = weight[i];
    }
}

const void *const balance_loss_kernel = (const void *)balance_loss;
const void *const gating_factors_kernel = (const void *)gating_factors;
