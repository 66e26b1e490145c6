/* Routing and its backward, with a warp for each token. */
#include "gpu/common/reduce.cuh"
#include "gpu/ptx/math.cuh"
#include "kernels.h"

#define TOKEN_FN DEVICE_FN
#define RARE_FN static __device__ __attribute__((noinline))
#define ROLLED NO_UNROLL
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define EACH(i) UNROLL for (int i = 0; i < at.items; i++)
enum { TOKEN_LANES = LANES, MOST_ITEMS = TFAN_ROUTE_MAX_EXPERTS / LANES };

typedef struct {
    int index, items, experts;
} token_lane;

DEVICE_FN uint32_t largest_of_lanes(uint32_t key) { return warp_reduction<MAX>(key); }
DEVICE_FN float sum_of_lanes(float value) { return warp_reduction<SUM>(value); }
DEVICE_FN float exp_of(float x) { return fast_exp2(x * LOG2_E); }
DEVICE_FN float reciprocal_of(float x) { return fast_reciprocal(x); }

/* Each branch starts all its loads before it uses one. */
DEVICE_FN void load_items(token_lane at, float *values, const void *row, tfan_dtype dtype) {
    const int left = at.experts - at.index;
    if (dtype == TFAN_F32) {
        const float *own = (const float *)row + at.index;
        EACH(i) values[i] = i * LANES < left ? own[i * LANES] : -INFINITY;
        return;
    }
    const uint16_t *own = (const uint16_t *)row + at.index;
    const uint32_t minus_infinity = dtype == TFAN_BF16 ? 0xFF80 : 0xFC00;
    uint32_t bits[MOST_ITEMS];
    EACH(i) bits[i] = i * LANES < left ? own[i * LANES] : minus_infinity;
    EACH(i) {
        values[i] =
            dtype == TFAN_BF16 ? low_of_pair<TFAN_BF16>(bits[i]) : low_of_pair<TFAN_F16>(bits[i]);
    }
}

template <tfan_dtype T>
DEVICE_FN void store_items_as(token_lane at, void *row, const float *values) {
    void *own = element_at(row, T, at.index);
    EACH(i) {
        if (i * LANES < at.experts - at.index) store_element(own, T, i * LANES, values[i]);
    }
}

DEVICE_FN void store_items(token_lane at, void *row, tfan_dtype dtype, const float *values) {
    if (dtype == TFAN_F32) return store_items_as<TFAN_F32>(at, row, values);
    if (dtype == TFAN_BF16) return store_items_as<TFAN_BF16>(at, row, values);
    store_items_as<TFAN_F16>(at, row, values);
}

#include "shared/router_token.h"

template <int ITEMS>
static __global__ void __launch_bounds__(ROUTE_THREADS) route_fwd(KERNEL_ARGS(route_fwd_args) a) {
    const tfan_route_fwd_params *p = &a.p;
    const token_lane at = {lane_index(), ITEMS, (int)p->shape.cols};
    const uint32_t sequences = max((uint32_t)p->batch.sequences, 1u);
    const uint32_t sequence = blockIdx.x % sequences, part = blockIdx.x / sequences;
    const int warps = (int)blockDim.x / LANES, warp = uniform(warp_index());
    const int width = p->batch.sequences ? TFAN_SUMS_WIDTH(at.experts) : 0;
    float *sums = (float *)block_shared_memory();
    for (uint32_t i = threadIdx.x; i < (uint32_t)(warps * width); i += blockDim.x) sums[i] = 0;
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();

    NO_UNROLL for (int64_t token = ((int64_t)part * warps + warp) * sequences + sequence;
                    token < p->shape.rows; token += (int64_t)gridDim.x * warps)
        route_token(at, p, token, sums + warp * width);

    if (width == 0) return;
    __syncthreads();
    float *partials = a.partials + part * a.partial_stride + (int64_t)sequence * width;
    for (int i = (int)threadIdx.x; i < width; i += (int)blockDim.x) {
        float sum = 0;
        for (int from = 0; from < warps; from++) sum += sums[from * width + i];
        partials[i] = sum;
    }
}

template <int ITEMS>
static __global__ void __launch_bounds__(ROUTE_THREADS) route_bwd(
    KERNEL_ARGS(tfan_route_bwd_params) p) {
    constexpr int WARPS = ROUTE_THREADS / LANES;
    const token_lane at = {lane_index(), ITEMS, (int)p.shape.cols};
    pdl_wait();
    pdl_launch_dependents();
    NO_UNROLL for (int64_t token = (int64_t)blockIdx.x * WARPS + uniform(warp_index());
                    token < p.shape.rows; token += (int64_t)gridDim.x * WARPS)
        differentiate_token(at, &p, token);
}

#define VARIANT(ITEMS) {ITEMS, (const void *)route_fwd<ITEMS>, (const void *)route_bwd<ITEMS>}

const route_variant route_variants[] = {VARIANT(1), VARIANT(4), VARIANT(8), VARIANT(MOST_ITEMS)};
