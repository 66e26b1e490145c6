/* A tile of scores, as each path's softmax (weights.h) takes it. Scores lie as [key][query], so a
 * vector holds one key's scores for several queries and a softmax needs no sums across lanes. */
#pragma once

#include "cpu/isa/products.h"

enum {
    TILE = 64,         /* queries or keys in a tile */
    PITCH = TILE + 16, /* between rows of TILE words: an odd number of lines uses every cache set */
    KEY_STEP = 4,      /* the softmax takes this many keys at a time */
};

/* A logit is `factor` times its score. Hidden ones are -inf, as are those that pad the queries to
 * whole vectors. */
typedef struct {
    float *scores;
    int keys, queries; /* keys is a multiple of KEY_STEP */
    float factor;
    const uint32_t *kept; /* all ones where dropout keeps a weight, else 0; NULL without dropout */
    float gain;           /* of a kept weight */
    bool coarse;          /* weights will be rounded to bfloat16, so 14 good bits are enough */
} score_tile;

/* Each query's largest logit so far, and its sum of exp(logit - top). */
typedef struct {
    float top[TILE];
    double sum[TILE];
} running_softmax;

/* What turns the tile dout.v into the gradient of the scores. */
typedef struct {
    float *dscores;
    const float *row_sums;   /* [TILE] */
    const float *cap_slopes; /* a tile; optional */
} score_gradient;
