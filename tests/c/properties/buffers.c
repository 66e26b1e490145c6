/* A trial's memory. A buffer touches the faulting pages before it or those after it, which shows
 * stray accesses even in code that has no sanitizer. ASan also sees those at its other end. */

/* For MAP_ANONYMOUS. NOLINTNEXTLINE(bugprone-reserved-identifier) */
#define _DEFAULT_SOURCE

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu/common/elements.h"
#include "harness.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes)
#endif

enum { GUARD_BYTES = 16 << 20, MOST_BUFFERS = 256, SCRATCH = OUTPUT + 1 };

typedef struct {
    uint8_t *pages, *data, *remembered;
    size_t page_bytes, bytes;
    size_t gap_bytes; /* between the elements */
    int use;
} buffer;

static buffer buffers[MOST_BUFFERS];
static int buffer_count;
static bool values_are_wild, empty_is_null;
static uint8_t latest_fill, remembered_fill;

void reset_buffers(void) {
    for (const buffer *b = buffers; b < buffers + buffer_count; b++) {
        ASAN_UNPOISON_MEMORY_REGION(b->pages, b->page_bytes);
        munmap(b->pages - GUARD_BYTES, b->page_bytes + 2 * GUARD_BYTES);
        free(b->remembered);
    }
    buffer_count = 0;
    values_are_wild = one_in(6);
    empty_is_null = one_in(2);
}

static uint8_t *allocate(int use, size_t bytes, size_t gap_bytes, int alignment) {
    if (bytes == 0 && empty_is_null) return NULL;
    EXPECT(buffer_count < MOST_BUFFERS);
    const size_t page_bytes = round_up((int64_t)bytes, sysconf(_SC_PAGESIZE));
    uint8_t *all = mmap(NULL, page_bytes + 2 * GUARD_BYTES, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(all != MAP_FAILED);
    uint8_t *pages = all + GUARD_BYTES;
    EXPECT(bytes == 0 || mprotect(pages, page_bytes, PROT_READ | PROT_WRITE) == 0);
    uint8_t *data = one_in(3) ? pages : pages + page_bytes - round_up((int64_t)bytes, alignment);
    ASAN_POISON_MEMORY_REGION(pages, data - pages);
    ASAN_POISON_MEMORY_REGION(data + bytes, pages + page_bytes - (data + bytes));
    buffers[buffer_count++] = (buffer){
        pages, data, use == SCRATCH ? NULL : malloc(bytes + 1), page_bytes, bytes, gap_bytes, use};
    return data;
}

static int bytes_of(int type) {
    return type == BYTES ? 1 : type == INTS ? 4 : type == LONGS ? 8 : dtype_bytes(type);
}

/* Repeats a short run, whose length is prime. */
static void fill_input(uint8_t *data, int type, size_t bytes) {
    const int size = bytes_of(type);
    const size_t drawn = min_i64((int64_t)bytes, 251 * size);
    for (size_t at = 0; at < drawn; at += size) {
        const float value = (float)between(-2000, 2000) / 1000;
        if (type < BYTES && !values_are_wild)
            narrow(data + at, type, &value, 1);
        else
            for (int i = 0; i < size; i++) data[at + i] = one_in(4) ? 0 : between(0, 255);
    }
    for (size_t at = drawn; at < bytes; at += drawn)
        memcpy(data + at, data, min_i64((int64_t)drawn, (int64_t)(bytes - at)));
}

static uint8_t *elements(role use, int type, int64_t span, int64_t count, bool is_aligned) {
    const int size = bytes_of(type);
    uint8_t *data = allocate(use, span * size, (span - count) * size, is_aligned ? 16 : size);
    if (use == INPUT) fill_input(data, type, span * size);
    return data;
}

void *dense(role use, int type, int64_t count) { return elements(use, type, count, count, false); }
void *aligned(role use, int type, int64_t count) { return elements(use, type, count, count, true); }

void *strided(role use, int type, extents shape, int64_t *strides) {
    int order[4] = {0, 1, 2, 3};
    for (int i = 1; i < shape.rank; i++) {
        const int other = (int)between(0, i), moved = order[other];
        order[other] = order[i], order[i] = moved;
    }
    int64_t span = max_i64(shape.run, 1), count = shape.run, first = 0;
    for (int i = 0; i < shape.rank; i++) {
        const int64_t size = shape.sizes[order[i]], last = max_i64(size - 1, 0);
        int64_t stride = span + (one_in(4) ? between(1, 9) : 0);
        if (shape.aligned)
            stride = round_up(stride, 8);
        else if (one_in(4))
            stride = use == INPUT && !one_in(3) ? 0 : -stride;
        strides[order[i]] = stride;
        span += last * llabs(stride);
        first += last * max_i64(-stride, 0);
        count *= size;
    }
    /* A GPU's idle threads work out addresses that they do not use, and below NULL those wrap. */
    for (int i = 0; on_gpu && count == 0 && i < shape.rank; i++) strides[i] = llabs(strides[i]);
    if (count == 0) return elements(use, type, 0, 0, true);
    return elements(use, type, span, count, shape.aligned) + first * bytes_of(type);
}

tfan_workspace scratch_of(size_t bytes, uint8_t fill) {
    uint8_t *data = allocate(SCRATCH, bytes, 0, 16);
    if (bytes > 0) memset(data, fill, bytes);
    return (tfan_workspace){data, bytes};
}

void prepare_buffers(uint8_t fill) {
    latest_fill = fill;
    for (const buffer *b = buffers; b < buffers + buffer_count; b++) {
        if (b->use == INPUT) memcpy(b->remembered, b->data, b->bytes);
        if (b->use == OUTPUT) memset(b->data, fill, b->bytes);
    }
}

bool inputs_are_untouched(void) {
    for (const buffer *b = buffers; b < buffers + buffer_count; b++)
        if (b->use == INPUT && memcmp(b->remembered, b->data, b->bytes) != 0) return false;
    return true;
}

bool outputs_are_untouched(void) {
    for (const buffer *b = buffers; b < buffers + buffer_count; b++)
        if (b->use == OUTPUT && b->bytes > 0 &&
            (b->data[0] != latest_fill || memcmp(b->data, b->data + 1, b->bytes - 1) != 0))
            return false;
    return true;
}

void remember_outputs(void) {
    remembered_fill = latest_fill;
    for (const buffer *b = buffers; b < buffers + buffer_count; b++)
        if (b->use == OUTPUT) memcpy(b->remembered, b->data, b->bytes);
}

int output_that_differs_or_has_holes(void) {
    for (int number = 0; number < buffer_count; number++) {
        const buffer b = buffers[number];
        if (b.use != OUTPUT) continue;
        size_t unwritten = 0;
        for (size_t i = 0; i < b.bytes; i++) {
            if (b.data[i] == b.remembered[i]) continue;
            if (b.data[i] != latest_fill || b.remembered[i] != remembered_fill) return number;
            unwritten++;
        }
        if (unwritten != b.gap_bytes) return number;
    }
    return -1;
}
