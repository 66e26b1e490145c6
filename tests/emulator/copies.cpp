/* Asynchronous copies. Each poisons its target at once and ends late, in any order. */
#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

constexpr uint32_t CHUNK_BYTES = 16;
constexpr int MAX_ROW_BYTES = 4 * MAX_BOX_SIDE;

template <typename T> T take(std::vector<T> &items, size_t index) {
    std::swap(items[index], items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
}

void check_global(const void *address, int bytes, const char *user) {
    note_global_access();
    if ((uintptr_t)address % CHUNK_BYTES || bytes <= 0 || bytes % CHUNK_BYTES)
        fault("%s takes %d bytes at %p; both must be positive multiples of 16", user, bytes,
              address);
}

/* Starts a write to shared memory that nothing else under way may touch. */
void claim(Span span, uint32_t alignment, const char *writer) {
    Block &block = *machine.block;
    block.shared.poison(span, alignment, writer);
    for (const Load &load : block.loads)
        if (load.to.overlaps(span))
            fault("%s writes byte %u of shared memory, which an earlier load has yet to fill",
                  writer, span.start - SHARED_START);
    for (const Store &store : block.unread_stores)
        if (store.from.overlaps(span))
            fault("%s writes byte %u of shared memory, which a store has yet to read", writer,
                  span.start - SHARED_START);
}

void start(const Load &load, uint32_t alignment, const char *name) {
    claim(load.to, alignment, name);
    check_no_product_reads(load.to, name);
    machine.block->shared.mark_fenced(load.to, true);
    machine.block->loads.push_back(load);
}

/* The part of a box's row that lies in the tensor: its bytes from `first` up to `end`, of which the
 * first is at `data`. Rows are numbered as they lie in shared memory. */
struct RowPart {
    uint8_t *data;
    int64_t first, end;
};

RowPart part_of_row(const Box &box, int row) {
    const TensorMap &map = *box.map;
    int64_t offset = box.corner[0];
    for (int i = 1; i < map.rank; row /= map.box[i++]) {
        const int64_t place = (int64_t)box.corner[i] + row % map.box[i];
        if (place < 0 || place >= map.sizes[i]) return {};
        offset += place * map.strides[i - 1];
    }
    const int64_t first = std::max<int64_t>(0, -(int64_t)box.corner[0]), size = map.element_bytes;
    const int64_t end = std::min<int64_t>(map.box[0], map.sizes[0] - box.corner[0]);
    if (first >= end) return {};
    return {(uint8_t *)map.data + (offset + first) * size, first * size, end * size};
}

/* Bytes outside the tensor are 0. */
void write_box(const Load &load, uint8_t *to) {
    const uint32_t row_bytes = load.box.map->row_bytes(), box = load.to.start;
    for (uint32_t start = 0; start < load.to.bytes; start += row_bytes) {
        uint8_t row[MAX_ROW_BYTES];
        const RowPart part = part_of_row(load.box, (int)(start / row_bytes));
        std::fill_n(row, row_bytes, 0);
        std::copy_n(part.data, part.end - part.first, row + part.first);
        for (uint32_t byte = 0; byte < row_bytes; byte += CHUNK_BYTES)
            memcpy(to + (swizzled(box + start + byte, load.box.map->swizzle_bytes) - box),
                   row + byte, CHUNK_BYTES);
    }
}

void finish(const Load &load) {
    uint8_t *to = machine.block->shared.at(load.to, CHUNK_BYTES, "a load");
    if (load.is_from_peer && !machine.block->peer->live_warps)
        fault("the peer has exited before a copy from it has ended");
    if (load.box.map)
        write_box(load, to);
    else
        memcpy(to, load.from ? load.from : load.words, load.to.bytes);
    deliver_bytes(load.barrier, load.to.bytes);
}

void finish(const std::vector<Chunk> &chunks) {
    SharedMemory &shared = machine.block->shared;
    for (const Chunk &chunk : chunks) {
        uint8_t *to = shared.at(chunk.to, chunk.to.bytes, "cp.async");
        std::fill_n(to, chunk.to.bytes, 0);
        std::copy_n((const uint8_t *)chunk.from, chunk.bytes, to);
        shared.mark_fenced(chunk.to, false);
    }
}

void read_shared(Store store) {
    const uint8_t *from = machine.block->shared.at(store.from, CHUNK_BYTES, "a store");
    const uint32_t swizzle = store.box.map ? store.box.map->swizzle_bytes : 0;
    store.bytes.resize(store.from.bytes);
    for (uint32_t byte = 0; byte < store.from.bytes; byte += CHUNK_BYTES)
        memcpy(&store.bytes[byte],
               from + (swizzled(store.from.start + byte, swizzle) - store.from.start), CHUNK_BYTES);
    machine.stores_to_land.push_back(std::move(store));
}

float widen_bf16(uint16_t bits) { return std::bit_cast<float>((uint32_t)bits << 16); }

uint16_t add_bf16(uint16_t a, uint16_t b) {
    const auto sum = std::bit_cast<uint32_t>(widen_bf16(a) + widen_bf16(b));
    return (sum + 0x7FFF + (sum >> 16 & 1)) >> 16;
}

void add_elements(void *to, const void *from, int64_t bytes, tfan_dtype dtype) {
    const auto add = [&]<typename T>(T (*sum)(T, T)) {
        std::transform((T *)to, (T *)((char *)to + bytes), (const T *)from, (T *)to, sum);
    };
    if (dtype == TFAN_F32) add(+[](float a, float b) { return a + b; });
    if (dtype == TFAN_F16) add(+[](Half a, Half b) { return (Half)((float)a + (float)b); });
    if (dtype == TFAN_BF16) add(add_bf16);
}

void land(Store store) {
    const TensorMap *map = store.box.map;
    if (!map) return add_elements(store.to, store.bytes.data(), store.from.bytes, TFAN_F32);
    for (uint32_t start = 0; start < store.from.bytes; start += map->row_bytes()) {
        const RowPart part = part_of_row(store.box, (int)(start / map->row_bytes()));
        if (store.adds)
            add_elements(part.data, &store.bytes[start], part.end, map->dtype);
        else
            std::copy_n(&store.bytes[start], part.end, part.data);
    }
}

void start(Store store, const char *name) {
    Thread &thread = *machine.thread;
    check_readable(store.from, name);
    store.owner = &thread, store.group = thread.store_groups;
    thread.has_unawaited_stores = thread.has_uncommitted_stores = true;
    machine.block->unread_stores.push_back(std::move(store));
    yield();
}

/* Of this thread's groups before `end`. */
void for_own(std::vector<Store> &stores, int end, void (*advance)(Store)) {
    for (size_t i = stores.size(); i-- > 0;)
        if (stores[i].owner == machine.thread && stores[i].group < end) advance(take(stores, i));
}

Box box_at(const void *map, std::initializer_list<int> corner) {
    note_global_access();
    check_box(map, corner);
    Box box = {(const TensorMap *)map};
    std::ranges::copy(corner, box.corner);
    return box;
}

constexpr Condition COUNTER_REACHED = {
    [](const void *counter, int value) { return *(const int *)counter >= value; },
    [](const void *counter, int value) {
        return text("value %d of the semaphore at %p, which is %d", value, counter,
                    *(const int *)counter);
    }};

constexpr Condition WORD_SET = {
    [](const void *word, int) { return *(const unsigned *)word != 0; },
    [](const void *word, int) { return text("another block to write the word at %p", word); }};

} // namespace

void advance_copies(Block &block) {
    const size_t loads = block.loads.size(), incoming = loads + block.awaited_chunks.size();
    const size_t index = random_below(incoming + block.unread_stores.size());
    if (index < loads) return finish(take(block.loads, index));
    if (index >= incoming) return read_shared(take(block.unread_stores, index - incoming));
    /* The oldest, since a thread's arrival follows all its earlier copies. */
    finish(block.awaited_chunks.front().chunks);
    deliver_arrival(block.awaited_chunks.front().barrier);
    block.awaited_chunks.pop_front();
}

void land_a_store() {
    land(take(machine.stores_to_land, random_below(machine.stores_to_land.size())));
}

void check_readable(Span span, const char *reader) {
    const Block &block = *machine.block;
    block.shared.at(span, CHUNK_BYTES, reader);
    for (const Load &load : block.loads)
        if (load.to.overlaps(span))
            fault("%s reads byte %u of shared memory, which a load has yet to fill", reader,
                  std::max(span.start, load.to.start) - SHARED_START);
    if (!block.shared.is_fenced(span))
        fault(
            "%s reads what stmatrix or cp.async wrote from byte %u on, with no proxy fence between",
            reader, span.start - SHARED_START);
}

void check_box(const void *map, std::initializer_list<int> corner) {
    const auto *tensor = (const TensorMap *)map;
    if ((uintptr_t)map % 64 || tensor->tag != TensorMap::TAG)
        fault("the tensor map at %p is not encoded, or not aligned to 64 bytes", map);
    if ((int)corner.size() != tensor->rank)
        fault("a box has %zu coordinates in a tensor of rank %d", corner.size(), tensor->rank);
    if ((int64_t)*corner.begin() * tensor->element_bytes % CHUNK_BYTES)
        fault("a box starts at column %d, which is not aligned to 16 bytes", *corner.begin());
}

void tma_load_box(uint32_t to, const void *map, std::initializer_list<int> corner, uint32_t barrier,
                  bool multicast) {
    const Box box = box_at(map, corner);
    Load load = {.to = {to, (uint32_t)box.map->box_bytes()}, .barrier = barrier, .box = box};
    start(load, LINE_BYTES, "a TMA load");
    if (multicast) {
        const InPeer in_peer(machine.block->index % 2 == 0);
        load.is_from_peer = true;
        start(load, LINE_BYTES, "a TMA multicast");
    }
    yield();
}

void tma_store_box(const void *map, std::initializer_list<int> corner, uint32_t from, bool adds) {
    const Box box = box_at(map, corner);
    if (std::min(corner) < 0) fault("a TMA store has a negative coordinate");
    if (adds && !box.map->is_summed) fault("a reduction's tensor map has no dtype");
    machine.block->shared.at({from, 0}, LINE_BYTES, "a TMA store");
    start({.from = {from, (uint32_t)box.map->box_bytes()}, .box = box, .adds = adds},
          "a TMA store");
}

void st_async(int rank, uint32_t to, const void *words, uint32_t barrier) {
    Load load = {.to = {to, CHUNK_BYTES}, .barrier = barrier};
    memcpy(load.words, words, CHUNK_BYTES);
    if (rank == (int)(machine.block->index % 2)) return start(load, CHUNK_BYTES, "st.async");
    const InPeer in_peer(rank);
    start(load, CHUNK_BYTES, "st.async");
}

void tma_load_1d(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    check_global(from, bytes, "tma_load_1d");
    start({.to = {to, (uint32_t)bytes}, .barrier = barrier, .from = from}, CHUNK_BYTES,
          "tma_load_1d");
    yield();
}

void tma_copy_cluster(int rank, uint32_t to, uint32_t from, int bytes, uint32_t barrier) {
    const Span source = {from, (uint32_t)bytes};
    check_readable(source, "tma_copy_cluster");
    const uint8_t *data = machine.block->shared.at(source, CHUNK_BYTES, "tma_copy_cluster");
    {
        const InPeer in_peer(rank);
        start({.to = {to, source.bytes}, .barrier = barrier, .from = data, .is_from_peer = true},
              CHUNK_BYTES, "tma_copy_cluster");
    }
    yield();
}

void tma_reduce_add(float *to, uint32_t from, int count) {
    check_global(to, 4 * count, "tma_reduce_add");
    start({.from = {from, 4 * (uint32_t)count}, .to = to}, "tma_reduce_add");
}

void tma_commit_group() {
    machine.thread->has_uncommitted_stores = false;
    machine.thread->store_groups++;
}

void tma_wait_group(int pending, bool landed) {
    Thread &thread = *machine.thread;
    if (thread.has_uncommitted_stores) fault("a wait misses stores that are not committed");
    yield();
    for_own(machine.block->unread_stores, thread.store_groups - pending, read_shared);
    if (landed) for_own(machine.stores_to_land, thread.store_groups - pending, land);
    thread.has_unawaited_stores &= pending > 0;
}

void wait_for_counter(const int *counter, int value) {
    note_global_access();
    wait_until(COUNTER_REACHED, counter, value);
}

void wait_for_word(const unsigned *word) {
    note_global_access();
    wait_until(WORD_SET, word, 0);
}

void cp_async(uint32_t to, uint32_t size, const void *from, int bytes) {
    note_global_access();
    if ((uintptr_t)from % size || bytes < 0 || bytes > (int)size)
        fault("a cp.async of %u bytes cannot read %d at %p", size, bytes, from);
    claim({to, size}, size, "cp.async");
    machine.thread->chunks.push_back({{to, size}, from, bytes});
}

void cp_async_wait_all() {
    yield();
    finish(std::exchange(machine.thread->chunks, {}));
}

void arrive_after_copies(uint32_t barrier) {
    machine.block->awaited_chunks.push_back({std::exchange(machine.thread->chunks, {}), barrier});
}

} // namespace emulator
