/* Lists the tiles of a packed batch, whose lengths only the device knows. */
#include "gpu/ptx/memory.cuh"
#include "kernels.h"
#include "schedule.cuh"

/* A counting sort of the sequences by their number of tiles. The order within a bucket varies from
 * run to run, which no result depends on. Offsets that go backwards can ask for more slots than
 * there are; a sequence that does not fit is left out whole. */
static __global__ void __launch_bounds__(PASS_THREADS) attn_list(KERNEL_ARGS(attn_list_args) a) {
    __shared__ int next_slot[PASS_THREADS];
    const batch_side *side = a.of_keys ? &a.batch.keys : &a.batch.queries;
    const int thread = (int)threadIdx.x, slots = a.schedule.tiles;
    next_slot[thread] = 0;
    pdl_wait();
    pdl_launch_dependents();
    if (thread == 0) *a.schedule.units_taken = 0;
    if (!a.schedule.slots) return;
    for (int slot = thread; slot < slots; slot += PASS_THREADS)
        a.schedule.slots[slot] = {.first_slot = -1};
    __syncthreads();

    for (int index = thread - 1; index <= side->count; index += PASS_THREADS) {
        const int tiles = tiles_in_room(side_span(side, index).room, a.tile_rows);
        atomicAdd(&next_slot[min(tiles, PASS_THREADS - 1)], tiles);
    }
    __syncthreads();
    unsigned slots_of_longer = 0;
    for (int bucket = thread + 1; bucket < PASS_THREADS; bucket++)
        slots_of_longer += next_slot[bucket];
    __syncthreads();
    next_slot[thread] = (int)slots_of_longer;
    __syncthreads();

    for (int index = thread - 1; index <= side->count; index += PASS_THREADS) {
        const attn_sequence sequence = sequence_of(&a.batch, index);
        const int tiles =
            tiles_in_room(a.of_keys ? sequence.keys.room : sequence.queries.room, a.tile_rows);
        const int first = atomicAdd(&next_slot[min(tiles, PASS_THREADS - 1)], tiles);
        if (first < 0 || first > slots - tiles) continue;
        for (int tile = 0; tile < tiles; tile++) a.schedule.slots[first + tile] = {sequence, first};
    }
}

const void *const attn_list_kernel = (const void *)attn_list;
