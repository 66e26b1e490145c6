/* A block's shared memory. Its addresses are the launch's dynamic bytes from SHARED_START on, and
 * then the __shared__ variables of all kernels. */
#include <algorithm>
#include <cstring>
#include <link.h>

#include "machine.h"

namespace emulator {
namespace {

constexpr uint32_t PAGE_BYTES = 256 << 10, TILE_ALIGNMENT = 1024;

/* A NaN as float32, bfloat16 and float16, and far out of range as an index. */
constexpr uint32_t POISON = 0x7FFF7FFF;

struct Variables {
    uint8_t *data;
    size_t bytes;
    SharedMemory *owner;
    const uint8_t *anchor; /* a later thread's segment may overlap a dead one's */
};

Variables variables;

/* The library's TLS segment, which holds nothing but __shared__ variables and this anchor. */
void find_variables() {
    alignas(TILE_ALIGNMENT) static thread_local uint8_t anchor;
    const auto holds_anchor = [](dl_phdr_info *library, size_t, void *inside) {
        for (int i = 0; i < library->dlpi_phnum; i++) {
            const auto &segment = library->dlpi_phdr[i];
            if (segment.p_type != PT_TLS ||
                (uintptr_t)inside - (uintptr_t)library->dlpi_tls_data >= segment.p_memsz)
                continue;
            variables.data = (uint8_t *)library->dlpi_tls_data;
            variables.bytes = segment.p_memsz;
            return 1;
        }
        return 0;
    };
    if (&anchor == variables.anchor) return;
    variables.anchor = &anchor;
    if (!dl_iterate_phdr(holds_anchor, &anchor)) fault("the library's TLS segment was not found");
}

void fill_with_poison(uint8_t *data, size_t bytes) {
    std::fill_n((uint32_t *)data, bytes / sizeof POISON, POISON);
}

} // namespace

SharedMemory::SharedMemory() : pages(map_guarded(PAGE_BYTES)) {}
SharedMemory::~SharedMemory() { unmap_guarded(pages, PAGE_BYTES); }

void SharedMemory::reset(uint32_t dynamic_bytes) {
    /* As close to the page that faults as its alignment allows. */
    const uint32_t padded = (dynamic_bytes + TILE_ALIGNMENT - 1) & -TILE_ALIGNMENT;
    bytes = dynamic_bytes;
    dynamic = (uint8_t *)pages + PAGE_BYTES - padded;
    ASAN_UNPOISON_MEMORY_REGION(dynamic, padded);
    fill_with_poison(dynamic, padded);
    ASAN_POISON_MEMORY_REGION(pages, PAGE_BYTES - padded);
    ASAN_POISON_MEMORY_REGION(dynamic + bytes, padded - bytes);

    find_variables();
    if (variables.owner == this) variables.owner = nullptr;
    variables_start = SHARED_START + padded + TILE_ALIGNMENT;
    saved_variables.resize(variables.bytes);
    fill_with_poison(saved_variables.data(), variables.bytes);
    fences = 0;
    fences_needed.assign((variables_start + variables.bytes) / LINE_BYTES + 1, 0);
}

void SharedMemory::make_current() {
    if (variables.owner == this) return;
    if (variables.owner)
        memcpy(variables.owner->saved_variables.data(), variables.data, variables.bytes);
    memcpy(variables.data, saved_variables.data(), variables.bytes);
    variables.owner = this;
}

__attribute__((no_sanitize("address"))) void SharedMemory::check_end() const {
    for (uint32_t offset = bytes; offset % TILE_ALIGNMENT; offset++)
        if (dynamic[offset] != (uint8_t)(POISON >> offset % 4 * 8))
            fault("byte %u of shared memory was written; the launch has %u", offset, bytes);
}

uint32_t SharedMemory::address_of(const void *pointer) const {
    const uintptr_t in_dynamic = (uintptr_t)pointer - (uintptr_t)dynamic;
    const uintptr_t in_variables = (uintptr_t)pointer - (uintptr_t)variables.data;
    if (in_variables < variables.bytes) return variables_start + in_variables;
    if (in_dynamic > bytes)
        fault("a pointer is at byte %td of shared memory; the launch has %u", in_dynamic, bytes);
    return SHARED_START + in_dynamic;
}

uint8_t *SharedMemory::at(Span span, uint32_t alignment, const char *user) const {
    const int64_t offset = (int64_t)span.start - SHARED_START;
    if (span.start & (alignment - 1))
        fault("%s uses byte %ld of shared memory, which is no multiple of %u", user, offset,
              alignment);
    if (offset >= 0 && offset + span.bytes <= bytes) return dynamic + offset;
    if (span.start >= variables_start &&
        (size_t)(span.start - variables_start) + span.bytes <= variables.bytes)
        return variables.data + (span.start - variables_start);
    fault("%s uses bytes %ld to %ld of shared memory; the launch has %u", user, offset,
          offset + span.bytes, bytes);
}

void SharedMemory::poison(Span span, uint32_t alignment, const char *user) const {
    fill_with_poison(at(span, alignment, user), span.bytes);
}

void SharedMemory::mark_fenced(Span span, bool fenced) {
    for (uint32_t line = span.start / LINE_BYTES; line * LINE_BYTES < span.start + span.bytes;
         line++)
        fences_needed[line] = fenced ? 0 : fences + 1;
}

bool SharedMemory::is_fenced(Span span) const {
    uint32_t needed = 0;
    for (uint32_t line = span.start / LINE_BYTES; line * LINE_BYTES < span.start + span.bytes;
         line++)
        needed = std::max(needed, fences_needed[line]);
    return needed <= fences;
}

uint8_t *dynamic_shared_memory() { return machine.block->shared.dynamic; }
uint32_t shared_address(const void *pointer) { return machine.block->shared.address_of(pointer); }
void fence_proxy_async() { machine.block->shared.fence(); }

} // namespace emulator
