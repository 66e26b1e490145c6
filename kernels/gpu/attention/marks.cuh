/* Searching a line of tile_marks. A NULL line stands for no mask: all tiles shown, none holed. */
#pragma once

#include "gpu/vendor.h"
#include "variants.h"

/* Bit 0 of each byte says whether that byte of a mask was not 0. */
DEVICE_FN uint32_t bytes_set(uint32_t bytes) {
    return (((bytes & 0x7F7F7F7Fu) + 0x7F7F7F7Fu) | bytes) >> 7 & 0x01010101u;
}

DEVICE_FN mark_word *mark_line(const tile_marks *marks, int batch, int head, int line) {
    if (!marks->words) return NULL;
    return marks->words + batch * marks->batch_stride + head * marks->head_stride +
           (int64_t)line * marks->line_words;
}

/* The shown tiles of `last`'s word, up to and with `last`, moved to the word's top. */
DEVICE_FN uint32_t shown_up_to(const mark_word *line, unsigned last) {
    return line[last / 32].shown << (31 - last % 32);
}

/* The highest shown tile from `first` to `last`; -1 for none. */
DEVICE_FN int last_shown_tile(const mark_word *line, int first, int last) {
    if (line) {
#pragma unroll 1
        for (; last >= first; last = (last & ~31) - 1) {
            const uint32_t bits = shown_up_to(line, last);
            if (bits == 0) continue;
            last -= __clz((int)bits);
            break;
        }
    }
    return last >= first ? last : -1;
}

/* How many tiles from `first` to `last` are shown. */
DEVICE_FN int count_shown_tiles(const mark_word *line, int first, int last) {
    if (!line) return max(last - first + 1, 0);
    int count = 0;
#pragma unroll 1
    for (; last >= first; last = (last & ~31) - 1)
        count += __popc(shown_up_to(line, last) >> max(31 - (last - first), 0));
    return count;
}

DEVICE_FN bool tile_is_holed(const mark_word *line, unsigned tile) {
    return line && (line[tile / 32].holed >> tile % 32 & 1);
}
