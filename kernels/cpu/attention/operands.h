/* A worker's scratch, and the forms that rows of a tensor take in it as operands of products.
 *
 * A task holds a span of queries, transposed, and streams tiles of keys past it. Padding is never
 * loaded. */
#pragma once

#include "cpu/isa/paths.h"
#include "tiles.h"

/* Words between the rows of a tile that has `dim` columns. */
static inline int64_t row_pitch(int64_t dim) { return round_up(dim, TILE_STEP) + LINE; }

/* Room for one side of a product. "qk" operands have `dim` columns; "vo" ones (v, dout), `dim_v`.
 */
typedef struct {
    float *qk, *vo;
} tile_room;

typedef struct {
    const tfan_attn_params *p;
    const vector_kernels *vectors;
    const pair_kernels *pairs; /* NULL when operands are floats */
    void (*product)(const tile_product *product);
    float *unclaimed; /* the rest of the scratch */

    float *scores, *cap_slopes, *rounded; /* [TILE][PITCH] */
    uint32_t *kept;
    tile_room rows;           /* as load_rows leaves them */
    float *paired, *by_depth; /* for transposed_left and store_transposed; each is a whole room */
} tile_worker;

/* What the workers of one call share. */
typedef struct {
    const tfan_attn_params *p;
    cpu_path path;
    char *memory;
    size_t worker_bytes;
} worker_pool;

/* Scratch for a worker that claims this many tiles of scores and tile_rooms besides its own. */
size_t worker_bytes(const tfan_attn_params *p, int tiles, int rooms);

/* Each start needs a finish, on the same thread. */
tile_worker start_worker(const worker_pool *pool, int number);
void finish_worker(const tile_worker *w);

float *claim_tile(tile_worker *w);
tile_room claim_room(tile_worker *w);

/* tile[row][column]: the left operand of a product that sums over columns. */
left_operand load_rows(const tile_worker *w, float *tile, const tfan_attn_tensor *t, row_span span,
                       int64_t dim);

/* From loaded rows, to[column][row]: the right operand of a product that sums over columns. */
void transpose_rows(const tile_worker *w, float *to, const float *rows, int count, int64_t dim);

/* From loaded rows, the right operand of a product that sums over rows. */
void copy_as_right(const tile_worker *w, float *to, const float *rows, int count, int64_t dim);

/* From loaded rows, the left operand of a product that sums over rows. It lasts until the next. */
left_operand transposed_left(const tile_worker *w, const float *rows, int count, int64_t dim);

/* A tile of weights as the operand of a product that sums over its queries, or over its keys. It
 * lasts until the next of either. */
left_operand weights_as_left(const tile_worker *w, const float *weights, const score_tile *shape);
const float *weights_as_right(const tile_worker *w, const float *weights, const score_tile *shape);

/* Writes `factor` times sums[row][column] to the real rows, and zeros to the padding. */
void store_rows(const tile_worker *w, const tfan_attn_tensor *t, row_span span, float *sums,
                int64_t dim, float factor);

/* Clears sums[column][row], and stores them as store_rows does. */
void clear_transposed(float *sums, int64_t dim);
void store_transposed(const tile_worker *w, const tfan_attn_tensor *t, row_span span,
                      const float *sums, int64_t dim, float factor);
