/* Grouped matrix products on sm_90.
 *
 * Blocks are persistent, in clusters of two that share a factor. Each has a producer warpgroup
 * (producer.cuh), and two consumers that take half of every tile. */
#include "epilogues.cuh"
#include "producer.cuh"

template <tfan_dtype T, gemm_kind KIND> DEVICE_FN void consume(const gemm_args *a, int warp) {
    consumer<KIND> c = {warp};
    NO_UNROLL for (uint32_t number = 0;; number++) {
        const gemm_tile *tile = await_tile<KIND>(number);
        const int steps = uniform(tile->steps);
        if (steps == 0) break;
        if (uniform(tile->rows) <= first_row(&c)) {
            NO_UNROLL for (int step = 0; step < steps + epilogue_steps<KIND>(a); step++) {
                await_step(&c);
                end_step(&c);
            }
            continue;
        }
        const tile_part part = part_of_tile(a, &c, tile);
        const routing r = load_routing(a, &c, part);
        float sums[SUMS];
        sum_tile<T>(a, &c, sums, steps, is_narrow<KIND>(a, uniform(tile->col)));
        /* FP8's products have no registers to keep it in. */
        finish_part<T>(a, &c, IS_FP8<KIND> ? part_of_tile(a, &c, tile) : part, sums, r);
    }
    tma_wait_group_read();
}

template <tfan_dtype T, gemm_kind KIND>
static __global__ void __launch_bounds__(GEMM_THREADS, 1) gemm_sm90(KERNEL_ARGS(gemm_args) a) {
    if (threadIdx.x == 0) {
        gemm_shared<KIND> *s = shared_of<KIND>();
        pipeline_init(&s->steps, GEMM_CLUSTER * CONSUMER_WARPS * WARP_ARRIVALS,
                      PRODUCER_WARPS + (threads_copy<KIND>(&a) ? WARPGROUP : 0));
        for (mbarrier &barrier : s->published) mbarrier_init(&barrier, 1);
        mbarrier_init_fence();
    }
    cluster_sync();
    pdl_wait();
    pdl_launch_dependents();

    const int warp = uniform(warp_index());
    if (warp < PRODUCER_WARPS) {
        setmaxnreg_dec<40>();
        produce<KIND>(&a, warp);
    } else {
        setmaxnreg_inc<232>();
        consume<T, KIND>(&a, warp - PRODUCER_WARPS);
    }
    /* The peer's consumers may still arrive at this block's barriers. */
    cluster_sync();
}

#define VARIANT(T, KIND) {(const void *)gemm_sm90<T, KIND>, sizeof(gemm_shared<KIND>)}
#define VARIANTS(T)                                                                                \
    {VARIANT(T, GEMM_RAGGED_M), VARIANT(T, GEMM_RAGGED_K), VARIANT(T, GEMM_FP8),                   \
     VARIANT(T, GEMM_FP8_BLOCKS)}

const gemm_variant gemm_sm90_variants[2][GEMM_KINDS] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16)};
