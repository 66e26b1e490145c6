/* Asynchronous copies. Each poisons its target at once and ends late, in any order. */
#include <algorithm>
#include <cstring>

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
    for (const Reduction &reduction : block.unread_reductions)
        if (reduction.from.overlaps(span))
            fault("%s writes byte %u of shared memory, which a reduction has yet to read", writer,
                  span.start - SHARED_START);
}

void start(const Load &load, uint32_t alignment, const char *name) {
    claim(load.to, alignment, name);
    check_no_product_reads(load.to, name);
    machine.block->shared.mark_fenced(load.to, true);
    machine.block->loads.push_back(load);
}

/* A row of a box, whose rows are numbered as they lie in shared memory. Bytes outside the tensor
 * are 0. */
void read_row(const Load &load, int row, uint8_t *bytes) {
    const TensorMap &map = *load.map;
    std::fill_n(bytes, map.row_bytes(), 0);
    int64_t offset = load.corner[0];
    for (int i = 1; i < map.rank; row /= map.box[i++]) {
        const int64_t place = (int64_t)load.corner[i] + row % map.box[i];
        if (place < 0 || place >= map.sizes[i]) return;
        offset += place * map.strides[i - 1];
    }
    const int64_t first = std::max<int64_t>(0, -(int64_t)load.corner[0]), size = map.element_bytes;
    const int64_t end = std::min<int64_t>(map.box[0], map.sizes[0] - load.corner[0]);
    if (first < end)
        std::copy_n((const uint8_t *)map.data + (offset + first) * size, (end - first) * size,
                    bytes + first * size);
}

void write_box(const Load &load, uint8_t *to) {
    const uint32_t row_bytes = load.map->row_bytes(), box = load.to.start;
    for (uint32_t start = 0; start < load.to.bytes; start += row_bytes) {
        uint8_t row[MAX_ROW_BYTES];
        read_row(load, (int)(start / row_bytes), row);
        for (uint32_t byte = 0; byte < row_bytes; byte += CHUNK_BYTES)
            memcpy(to + (swizzled(box + start + byte, load.map->swizzle_bytes) - box), row + byte,
                   CHUNK_BYTES);
    }
}

void finish(const Load &load) {
    uint8_t *to = machine.block->shared.at(load.to, CHUNK_BYTES, "a load");
    if (load.is_from_peer && !machine.block->peer->live_warps)
        fault("the peer has exited before a copy from it has ended");
    if (load.map)
        write_box(load, to);
    else
        memcpy(to, load.from, load.to.bytes);
    deliver_bytes(load.barrier, load.to.bytes);
}

void read_shared(Reduction reduction) {
    const auto *from =
        (const float *)machine.block->shared.at(reduction.from, CHUNK_BYTES, "a sum");
    reduction.values.assign(from, from + reduction.from.bytes / 4);
    machine.reductions_to_land.push_back(std::move(reduction));
}

void land(Reduction reduction) {
    for (size_t i = 0; i < reduction.values.size(); i++) reduction.to[i] += reduction.values[i];
}

void for_own(std::vector<Reduction> &reductions, void (*advance)(Reduction)) {
    for (size_t i = reductions.size(); i-- > 0;)
        if (reductions[i].owner == machine.thread) advance(take(reductions, i));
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
    const size_t loads = block.loads.size();
    const size_t index = random_below(loads + block.unread_reductions.size());
    if (index < loads)
        finish(take(block.loads, index));
    else
        read_shared(take(block.unread_reductions, index - loads));
}

void land_a_reduction() {
    land(take(machine.reductions_to_land, random_below(machine.reductions_to_land.size())));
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

void tma_load_box(uint32_t to, const void *map, std::initializer_list<int> corner,
                  uint32_t barrier) {
    note_global_access();
    check_box(map, corner);
    const auto *tensor = (const TensorMap *)map;
    Load load = {.to = {to, (uint32_t)tensor->box_bytes()}, .barrier = barrier, .map = tensor};
    std::copy(corner.begin(), corner.end(), load.corner);
    start(load, LINE_BYTES, "a TMA load");
    yield();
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
    const Span span = {from, 4 * (uint32_t)count};
    check_global(to, 4 * count, "tma_reduce_add");
    check_readable(span, "tma_reduce_add");
    machine.thread->has_unawaited_reductions = machine.thread->has_uncommitted_reductions = true;
    machine.block->unread_reductions.push_back({machine.thread, to, span, {}});
    yield();
}

void tma_commit_group() { machine.thread->has_uncommitted_reductions = false; }

void tma_wait_group(bool landed) {
    if (machine.thread->has_uncommitted_reductions)
        fault("a wait misses reductions that are not committed");
    yield();
    for_own(machine.block->unread_reductions, read_shared);
    if (landed) for_own(machine.reductions_to_land, land);
    machine.thread->has_unawaited_reductions = false;
}

void wait_for_counter(const int *counter, int value) {
    note_global_access();
    wait_until(COUNTER_REACHED, counter, value);
}

void wait_for_word(const unsigned *word) {
    note_global_access();
    wait_until(WORD_SET, word, 0);
}

void cp_async_16(uint32_t to, const void *from, int bytes) {
    check_global(from, CHUNK_BYTES, "cp.async");
    if (bytes < 0 || bytes > (int)CHUNK_BYTES) fault("cp.async cannot read %d of 16 bytes", bytes);
    claim({to, CHUNK_BYTES}, CHUNK_BYTES, "cp.async");
    machine.thread->chunks.push_back({to, from, bytes});
}

void cp_async_wait_all() {
    yield();
    SharedMemory &shared = machine.block->shared;
    for (const Chunk &chunk : machine.thread->chunks) {
        uint8_t *to = shared.at({chunk.to, CHUNK_BYTES}, CHUNK_BYTES, "cp.async");
        std::fill_n(to, CHUNK_BYTES, 0);
        std::copy_n((const uint8_t *)chunk.from, chunk.bytes, to);
        shared.mark_fenced({chunk.to, CHUNK_BYTES}, false);
    }
    machine.thread->chunks.clear();
}

} // namespace emulator
