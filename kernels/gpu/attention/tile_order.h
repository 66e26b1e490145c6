/* Which tiles a band reaches, and in which order the tiles of many heads are taken. */
#pragma once

#include "batch.h"

SHARED_FN int tiles_in_room(int room, int tile_rows) { return (room + tile_rows - 1) / tile_rows; }

/* Inclusive; `last` is -1 for none. */
typedef struct {
    int first, last;
} tile_range;

/* The key tiles that `rows` queries from `query` on see. */
SHARED_FN tile_range key_tiles_in_band(attn_band band, int query, int rows, int key_tile) {
    const int begin = band_key_begin(band, query);
    const int end = band_key_end(band, (query + rows < band.seq_q ? query + rows : band.seq_q) - 1);
    const tile_range range = {begin / key_tile,
                              query < band.seq_q && begin < end ? (end - 1) / key_tile : -1};
    return range;
}

/* The query tiles that see `rows` keys from `key` on. */
SHARED_FN tile_range query_tiles_in_band(attn_band band, int key, int rows, int query_tile) {
    const int begin = band_query_begin(band, key);
    const int end = band_query_end(band, (key + rows < band.seq_k ? key + rows : band.seq_k) - 1);
    const tile_range range = {begin / query_tile, begin < end ? (end - 1) / query_tile : -1};
    return range;
}

SHARED_FN unsigned section_heads(unsigned section_tiles, unsigned heads, unsigned tiles) {
    const unsigned enough = (section_tiles + tiles - 1) / tiles;
    return heads < enough ? heads : enough;
}

/* Heads go in sections of at least `section_tiles`, whose operands stay in L2, and within a section
 * rank by rank. Sections are counted from the end, so that the last is a full one. Returns the
 * head.
 */
SHARED_FN int place_ranked(unsigned unit, unsigned heads, unsigned tiles, unsigned section_tiles,
                           int *rank) {
    const unsigned full = section_heads(section_tiles, heads, tiles);
    const unsigned heads_left = heads - (heads - 1 - unit / tiles) / full * full;
    const unsigned size = full < heads_left ? full : heads_left, first = heads_left - size;
    *rank = (int)((unit - first * tiles) / size);
    return (int)(first + (unit - first * tiles) % size);
}
