/* The gradients' sum of squares and count of zeros: first for each chunk, then over the chunks. */
#include "chunks.cuh"

/* Loads that a thread has in flight. */
enum { BATCH = 4 };

template <tfan_dtype T, int N, int LOADS>
DEVICE_FN void scan_run(float (&sums)[SCAN_SUMS], void *run, int count, float factor,
                        bool overwrite) {
    constexpr int STRIDE = OPTIM_THREADS * N;
    float g[N];
    NO_UNROLL for (int done = 0; done < count; done += LOADS * STRIDE) {
        const int first = done + (int)threadIdx.x * N;
        packet<T, N> batch[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++)
            batch[i] = load_packet<T, N>(run, first + i * STRIDE, first + i * STRIDE < count);
        __syncthreads(); /* or ptxas starts the later loads only once the first has come */
        UNROLL for (int i = 0; i < LOADS; i++) {
            float zeros = 0;
            unpack(g, batch[i]);
            UNROLL for (float &value : g) {
                value *= factor;
                sums[SQUARES] = fmaf(value, value, sums[SQUARES]);
                zeros += value == 0.0f ? 1.0f : 0.0f;
            }
            sums[ZEROS] += first + i * STRIDE < count ? zeros : 0.0f;
        }
    }
    /* Read again, from the caches: keeping the batch would leave registers for fewer loads. */
    NO_UNROLL for (int at = (int)threadIdx.x * N; overwrite && at < count; at += STRIDE) {
        unpack(g, load_packet<T, N>(run, at, true));
        UNROLL for (float &value : g)
            value *= factor;
        store_packet(run, at, true, rounded<T>(g));
    }
}

/* Whole aligned packets, and singly the few elements on either side of them. */
template <tfan_dtype T>
DEVICE_FN void scan_chunk(float (&sums)[SCAN_SUMS], const chunk &c, bool overwrite) {
    void *start = element_at(c.entry->values.data, T, c.first);
    const int head = min((int)(-(uintptr_t)start % 16) / dtype_bytes(T), c.count);
    const int body = (c.count - head) / PACKET<T> * PACKET<T>, tail = c.count - head - body;
    const float factor = gradient_factor(c.entry);
    scan_run<T, PACKET<T>, BATCH>(sums, element_at(start, T, head), body, factor, overwrite);
    scan_run<T, 1, 1>(sums, start, head, factor, overwrite);
    scan_run<T, 1, 1>(sums, element_at(start, T, head + body), tail, factor, overwrite);
}

static __global__ void __launch_bounds__(OPTIM_THREADS, 6) scan_chunks(KERNEL_ARGS(scan_args) a) {
    pdl_wait();
    pdl_launch_dependents();
    const chunk c = find_chunk(a.list, blockIdx.x);
    const tfan_dtype dtype = c.entry->values.dtype;
    float sums[SCAN_SUMS] = {};
    if (dtype == TFAN_F32) scan_chunk<TFAN_F32>(sums, c, a.overwrite);
    if (dtype == TFAN_BF16) scan_chunk<TFAN_BF16>(sums, c, a.overwrite);
    if (dtype == TFAN_F16) scan_chunk<TFAN_F16>(sums, c, a.overwrite);
    reduce_block<SUM, OPTIM_THREADS>(sums);
    store_packet(a.partials + (int64_t)blockIdx.x * SCAN_SUMS, 0, threadIdx.x == 0,
                 rounded<TFAN_F32>(sums));
}

/* One block, so it takes many loads in flight to be quick. */
static __global__ void __launch_bounds__(OPTIM_THREADS, 1) sum_chunks(KERNEL_ARGS(scan_args) a) {
    constexpr int LOADS = 32;
    __shared__ unsigned long long all_zeros;
    if (threadIdx.x == 0) all_zeros = 0;
    pdl_wait();
    double squares = 0;
    unsigned long long zeros = 0;
    NO_UNROLL for (int64_t first = threadIdx.x; first < a.list.chunks;
                    first += LOADS * OPTIM_THREADS) {
        packet<TFAN_F32, SCAN_SUMS> batch[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++)
            batch[i] = load_packet<TFAN_F32, SCAN_SUMS>(a.partials + first * SCAN_SUMS,
                                                        i * OPTIM_THREADS * SCAN_SUMS,
                                                        first + i * OPTIM_THREADS < a.list.chunks);
        float sums[SCAN_SUMS] = {}, partial[SCAN_SUMS];
        UNROLL for (const auto &loaded : batch) {
            unpack(partial, loaded);
            combine<SUM>(sums, partial);
        }
        squares += sums[SQUARES];
        zeros += (uint32_t)sums[ZEROS];
    }
    const float sum_of_squares = block_reduction<SUM, OPTIM_THREADS>((float)squares);
    if (zeros > 0) atomicAdd(&all_zeros, zeros);
    __syncthreads();
    if (threadIdx.x == 0 && a.sum_of_squares) *a.sum_of_squares = sum_of_squares;
    if (threadIdx.x == 0 && a.zeros) *a.zeros = (int64_t)all_zeros;
}

const void *const scan_chunks_kernel = (const void *)scan_chunks;
const void *const sum_chunks_kernel = (const void *)sum_chunks;
