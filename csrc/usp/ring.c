/* A step pairs each of a rank's pieces of queries with each of its source's pieces of keys. Pairs
 * that see nothing are left out, the rest are trimmed to the window, and neighbours that need no
 * positions are joined. Plain causal attention under zigzag is thus one block in every step, with
 * half of all pairs. With offsets or lengths, which the host may not read, pieces stay whole. */
#include "ring.h"

#include "shared/attention_fp8.h"
#include "shared/usp.h"

static bool is_ragged(const tfan_attn_params *whole) {
    return attn_is_packed(whole) || whole->queries.lengths || whole->keys.lengths;
}

/* A band over all pieces, laid end to end, outside which no query sees a key. Zigzag pieces of a
 * packed batch keep the order of each sequence's rows, but not their distances. */
static attn_band bounding_band(const tfan_usp_params *p) {
    const tfan_attn_params *whole = &p->whole;
    const bool is_aligned = p->same_sequences && whole->seq_q == whole->seq_k;
    const attn_window unbounded = {ATTN_MAX_SEQ, ATTN_MAX_SEQ};
    attn_window window = is_ragged(whole) && !is_aligned ? unbounded : attn_window_of(whole);
    if (attn_is_packed(whole) && p->zigzag)
        window = (attn_window){ATTN_MAX_SEQ, window.right == 0 ? 0 : ATTN_MAX_SEQ};
    return attn_band_of(window, (int)whole->seq_q, (int)whole->seq_k);
}

/* Rows of one piece, counted over all pieces. */
typedef struct {
    int number, start, begin, end;
    int held_start;
} piece;

static piece piece_of(const tfan_usp_params *p, int rank, int half, int64_t all_rows) {
    const int rows = (int)all_rows / usp_pieces(p), number = half ? usp_pieces(p) - 1 - rank : rank;
    return (piece){number, number * rows, number * rows, (number + 1) * rows, half * rows};
}

/* Keeps whole FP8 blocks, so that rows are rounded alike in every step. */
static piece trimmed(piece x, int begin, int end) {
    const int rows = x.end - x.start;
    x.begin =
        x.start + clamp_int(begin - x.start, 0, rows) / ATTN_FP8_BLOCK_ROWS * ATTN_FP8_BLOCK_ROWS;
    x.end = x.start + (int)min_i64(round_up(end - x.start, ATTN_FP8_BLOCK_ROWS), rows);
    return x;
}

static tfan_range held_range(piece x) {
    return (tfan_range){x.held_start + x.begin - x.start, x.end - x.begin};
}

/* False if the pair needs no block. A query meets the sink along with the keys of its own piece. */
static bool pair_up(const tfan_usp_params *p, piece q, piece k, tfan_usp_block *block) {
    const tfan_attn_params *whole = &p->whole;
    const attn_band band = bounding_band(p);
    const bool has_sink = whole->sink && q.number == k.number;
    const int key_begin = band_key_begin(band, q.begin), key_end = band_key_end(band, q.end - 1);
    const bool sees_keys = max_i64(key_begin, k.begin) < min_i64(key_end, k.end);
    if (q.begin == q.end || !(sees_keys || has_sink)) return false;
    if (!is_ragged(whole) && !has_sink) {
        q = trimmed(q, band_query_begin(band, k.begin), band_query_end(band, k.end - 1));
        k = trimmed(k, key_begin, key_end);
    }
    const bool sees_all =
        band_key_begin(band, q.end - 1) <= k.begin && band_key_end(band, q.begin) >= k.end;
    const bool is_shifted = band.seq_q - q.end != band.seq_k - k.end;
    *block = (tfan_usp_block){.queries = held_range(q),
                              .keys = held_range(k),
                              .query_piece = q.number,
                              .key_piece = k.number,
                              .is_banded = is_ragged(whole) || !sees_all,
                              .is_placed =
                                  is_ragged(whole) || (is_shifted && (!sees_all || whole->slopes)),
                              .has_sink = has_sink};
    return true;
}

static bool is_same(tfan_range a, tfan_range b) { return a.first == b.first && a.count == b.count; }

static bool is_next(tfan_range a, tfan_range b) { return a.first + a.count == b.first; }

/* Makes `a` cover `b` too, if together they are a rectangle in which positions do not matter. */
static bool join(const tfan_usp_params *p, tfan_usp_block *a, const tfan_usp_block *b) {
    if (p->whole.slopes || a->is_banded || b->is_banded) return false;
    if (is_same(a->queries, b->queries) && is_next(a->keys, b->keys)) {
        a->keys.count += b->keys.count;
        a->has_sink |= b->has_sink;
        return true;
    }
    if (!is_same(a->keys, b->keys) || !is_next(a->queries, b->queries) ||
        a->has_sink != b->has_sink)
        return false;
    a->queries.count += b->queries.count;
    return true;
}

/* Held rows keep their order, which is all that a causal mask over a rank's own keys asks. */
static bool is_plain_causal(const tfan_usp_params *p) {
    const tfan_attn_params *whole = &p->whole;
    const attn_window window = attn_window_of(whole);
    return !is_ragged(whole) && !whole->slopes && whole->seq_q == whole->seq_k &&
           whole->seq_q > 0 && window.right == 0 && window.left >= whole->seq_k;
}

static void list_blocks(const tfan_usp_params *p, int rank, tfan_usp_step *step) {
    const int halves = p->zigzag ? 2 : 1;
    if (step->source == rank && is_plain_causal(p)) {
        const tfan_range all = {0, p->whole.seq_q / p->ring_size};
        step->blocks[step->block_count++] = (tfan_usp_block){
            all, all, rank, rank, .is_banded = true, .has_sink = p->whole.sink != NULL};
        return;
    }
    for (int pair = 0; pair < halves * halves; pair++) {
        tfan_usp_block *last = &step->blocks[step->block_count];
        step->block_count +=
            pair_up(p, piece_of(p, rank, pair / halves, p->whole.seq_q),
                    piece_of(p, step->source, pair % halves, p->whole.seq_k), last);
        while (step->block_count > 1 &&
               join(p, &step->blocks[step->block_count - 2], &step->blocks[step->block_count - 1]))
            step->block_count--;
    }
}

/* Which blocks a ragged call has depends on `same_sequences`, so there all keys travel. */
static tfan_range needed_keys(const tfan_usp_params *p, const tfan_usp_step *step) {
    const int64_t held = p->whole.seq_k / p->ring_size;
    if (is_ragged(&p->whole)) return (tfan_range){0, held};
    int64_t begin = held, end = 0;
    for (int i = 0; i < step->block_count; i++) {
        const tfan_range keys = step->blocks[i].keys;
        begin = min_i64(begin, keys.first);
        end = max_i64(end, keys.first + keys.count);
    }
    return begin < end ? (tfan_range){begin, end - begin} : (tfan_range){0, 0};
}

/* All but what the rank lends. */
static tfan_usp_step own_work(const tfan_usp_params *p, int rank, int number) {
    tfan_usp_step step = {.source = (rank + p->ring_size - number) % p->ring_size,
                          .target = (rank + number) % p->ring_size};
    list_blocks(p, rank, &step);
    if (number > 0) step.received = needed_keys(p, &step);
    return step;
}

tfan_usp_step ring_step(const tfan_usp_params *p, int number) {
    tfan_usp_step step = own_work(p, p->ring_rank, number);
    step.sent = own_work(p, step.target, number).received;
    for (int rank = 0; rank < p->ring_size && !step.exchanges; rank++)
        step.exchanges = own_work(p, rank, number).received.count > 0;
    return step;
}
