/* Asynchronous copies. Each poisons its target at once and ends late, in any order. */
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace emulator {
namespace {

constexpr uint32_t CHUNK_BYTES = 16;
constexpr int BOX_COLUMNS = 64, CHUNK_COLUMNS = 8;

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
    for (const Addition &addition : block.unread_additions)
        if (addition.from.overlaps(span))
            fault("%s writes byte %u of shared memory, which an addition has yet to read", writer,
                  span.start - SHARED_START);
}

void start(const Load &load, uint32_t alignment, const char *name) {
    claim(load.to, alignment, name);
    check_no_product_reads(load.to, name);
    machine.block->shared.mark_fenced(load.to, true);
    machine.block->loads.push_back(load);
}

/* One line of a box. Elements outside the tensor are 0. */
void read_line(const Load &load, int line, uint16_t *elements) {
    const TileMap &map = *load.map;
    const int64_t place[] = {(int64_t)load.row + line % map.box_rows,
                             (int64_t)load.head + line / map.box_rows, load.batch};
    std::fill_n(elements, BOX_COLUMNS, 0);
    int64_t offset = load.column;
    for (int i = 0; i < 3; i++) {
        if (place[i] < 0 || place[i] >= map.sizes[i + 1]) return;
        offset += place[i] * map.strides[i];
    }
    const int64_t first = std::max<int64_t>(0, -(int64_t)load.column);
    const int64_t end = std::min<int64_t>(BOX_COLUMNS, map.sizes[0] - load.column);
    if (first < end) std::copy_n(map.data + offset + first, end - first, elements + first);
}

void finish(const Load &load) {
    uint8_t *to = machine.block->shared.at(load.to, CHUNK_BYTES, "a load");
    if (load.is_from_twin && !machine.block->twin->live_warps)
        fault("the twin has exited before a copy from it has ended");
    if (!load.map) memcpy(to, load.from, load.to.bytes);
    for (uint32_t start = 0; load.map && start < load.to.bytes; start += LINE_BYTES) {
        uint16_t elements[BOX_COLUMNS];
        read_line(load, (int)(start / LINE_BYTES), elements);
        for (uint32_t byte = 0; byte < LINE_BYTES; byte += CHUNK_BYTES)
            memcpy(to + (swizzled(load.to.start + start + byte) - load.to.start),
                   elements + byte / 2, CHUNK_BYTES);
    }
    deliver_bytes(load.barrier, load.to.bytes);
}

void read_shared(Addition addition) {
    const auto *from = (const float *)machine.block->shared.at(addition.from, CHUNK_BYTES, "a sum");
    addition.values.assign(from, from + addition.from.bytes / 4);
    machine.additions_to_land.push_back(std::move(addition));
}

void land(Addition addition) {
    for (size_t i = 0; i < addition.values.size(); i++) addition.to[i] += addition.values[i];
}

void for_own(std::vector<Addition> &additions, void (*advance)(Addition)) {
    for (size_t i = additions.size(); i-- > 0;)
        if (additions[i].owner == machine.thread) advance(take(additions, i));
}

constexpr Condition COUNTER_REACHED = {
    [](const void *counter, int value) { return *(const int *)counter >= value; },
    [](const void *counter, int value) {
        return text("turn %d of the counter at %p, which is %d", value, counter,
                    *(const int *)counter);
    }};

} // namespace

void advance_copies(Block &block) {
    const size_t loads = block.loads.size();
    const size_t index = random_below(loads + block.unread_additions.size());
    if (index < loads)
        finish(take(block.loads, index));
    else
        read_shared(take(block.unread_additions, index - loads));
}

void land_an_addition() {
    land(take(machine.additions_to_land, random_below(machine.additions_to_land.size())));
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

void check_box(const void *map, int column) {
    if ((uintptr_t)map % 64 || ((const TileMap *)map)->tag != TileMap::TAG)
        fault("the tile map at %p is not encoded, or not aligned to 64 bytes", map);
    if (column % CHUNK_COLUMNS)
        fault("a box starts at column %d, which is no multiple of 8", column);
}

void load_box(uint32_t to, const void *map, int column, int row, int head, int batch,
              uint32_t barrier) {
    note_global_access();
    check_box(map, column);
    const auto *tiles = (const TileMap *)map;
    const Span span = {to, tiles->box_rows * tiles->box_heads * LINE_BYTES};
    start({span, barrier, nullptr, tiles, column, row, head, batch}, LINE_BYTES, "load_box");
    yield();
}

void load_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    check_global(from, bytes, "load_bytes");
    start({.to = {to, (uint32_t)bytes}, .barrier = barrier, .from = from}, CHUNK_BYTES,
          "load_bytes");
    yield();
}

void copy_to_twin(uint32_t to, uint32_t from, int bytes, uint32_t barrier) {
    const Span source = {from, (uint32_t)bytes};
    check_readable(source, "copy_to_twin");
    const uint8_t *data = machine.block->shared.at(source, CHUNK_BYTES, "copy_to_twin");
    {
        const InTwin in_twin;
        start({.to = {to, source.bytes}, .barrier = barrier, .from = data, .is_from_twin = true},
              CHUNK_BYTES, "copy_to_twin");
    }
    yield();
}

void add_floats(float *to, uint32_t from, int count) {
    const Span span = {from, 4 * (uint32_t)count};
    check_global(to, 4 * count, "add_floats_async");
    check_readable(span, "add_floats_async");
    machine.thread->has_unawaited_additions = machine.thread->has_uncommitted_additions = true;
    machine.block->unread_additions.push_back({machine.thread, to, span, {}});
    yield();
}

void commit_additions() { machine.thread->has_uncommitted_additions = false; }

void wait_for_additions(bool landed) {
    if (machine.thread->has_uncommitted_additions)
        fault("a wait misses additions that are not committed");
    yield();
    for_own(machine.block->unread_additions, read_shared);
    if (landed) for_own(machine.additions_to_land, land);
    machine.thread->has_unawaited_additions = false;
}

void wait_for_counter(const int *counter, int value) {
    note_global_access();
    wait_until(COUNTER_REACHED, counter, value);
}

void copy_chunk(uint32_t to, const void *from, int bytes) {
    check_global(from, CHUNK_BYTES, "cp.async");
    if (bytes < 0 || bytes > (int)CHUNK_BYTES) fault("cp.async cannot read %d of 16 bytes", bytes);
    claim({to, CHUNK_BYTES}, CHUNK_BYTES, "cp.async");
    machine.thread->chunks.push_back({to, from, bytes});
}

void wait_for_chunks() {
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
