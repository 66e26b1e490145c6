/* Makes a pack of the long sequences alone; see attn_long_args. */
#include "gpu/common/scan.cuh"
#include "gpu/ptx/memory.cuh"
#include "passes.h"

/* One block, in which a thread takes a run of sequences. Offsets that go backwards can make more
 * long ones than there are places, and the last are then left out. */
static __global__ void __launch_bounds__(PASS_THREADS) attn_list_long(
    KERNEL_ARGS(attn_long_args) a) {
    const int thread = (int)threadIdx.x;
    const auto for_own_long = [&](auto visit) {
        const int64_t all = a.batch.queries.count;
        const int end = (int)(all * (thread + 1) / PASS_THREADS);
        for (int index = (int)(all * thread / PASS_THREADS); index < end; index++) {
            const attn_sequence sequence = sequence_of(&a.batch, index);
            if (!is_short(&sequence)) visit(index);
        }
    };
    pdl_wait();
    uint32_t own = 0;
    for_own_long([&](int) { own++; });
    const scanned counts = scan_block<PASS_THREADS>(own, 1 << 30);
    int place = (int)counts.before;
    for_own_long([&](int index) {
        if (place < a.count) a.origins[place++] = index;
    });
    const int found = min((int)counts.total, a.count);
    __syncthreads();

    for (int i = thread; i <= a.count; i += PASS_THREADS) {
        attn_sequence s = {0, {a.batch.queries.rows, 0, 0}, {a.batch.keys.rows, 0, 0}};
        if (i < found) s = sequence_of(&a.batch, a.origins[i]);
        a.query_offsets[i] = s.queries.start, a.query_lengths[i] = s.queries.length;
        a.key_offsets[i] = s.keys.start, a.key_lengths[i] = s.keys.length;
        a.shifts[i] = attn_shift_of(a.batch.shifts, s.index, s.queries.length);
    }
    for (int64_t i = thread; i < (int64_t)found * a.heads; i += PASS_THREADS) {
        const int64_t origin = a.origins[i / a.heads], head = i % a.heads;
        if (a.seeds) a.seeds[i] = a.all_seeds[origin * a.heads + head];
        if (a.slopes) a.slopes[i] = a.all_slopes[origin * a.slopes_batch_stride + head];
    }
}

const void *const attn_list_long_kernel = (const void *)attn_list_long;
