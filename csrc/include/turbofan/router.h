/* Choosing each token's experts, and the losses that balance their loads. */
#ifndef TURBOFAN_ROUTER_H
#define TURBOFAN_ROUTER_H

#include "rows.h"

enum { TFAN_ROUTE_MAX_EXPERTS = 1024, TFAN_ROUTE_MAX_SUMMED_TOKENS = 1 << 24 };

typedef enum { TFAN_SCORE_SOFTMAX, TFAN_SCORE_SIGMOID, TFAN_SCORE_SQRT_SOFTPLUS } tfan_score;

/* An expert's weight is scale * its score, over the chosen scores' sum + 1e-20 if `normalize`.
 * A logit of -inf has the score 0. */
typedef struct {
    int64_t top_k; /* from 1 to the number of experts */
    tfan_score score;
    bool normalize;
    float scale;
} tfan_route_options;

/* Experts form `count` equal runs, of which a token chooses only from the best `kept`. A run's rank
 * is the sum of its best `top_k` scores with their biases. All zeros for no groups. */
typedef struct {
    int64_t count, kept, top_k;
    bool by_logits; /* logits stand for the scores, in this choice and in that of the experts */
} tfan_expert_groups;

/* The tokens that the losses count. Token t is in sequence t % sequences. */
typedef struct {
    int64_t sequences;      /* 0 for no losses */
    const uint8_t *padding; /* [tokens], optional: all but 0 leave a token out */
} tfan_route_batch;

/* A sequence's sums over its tokens, in order, for e experts:
 *     [e]  the probabilities: scores over the sum of all a token's
 *     [1]  the squares of logsumexp(logits)
 *     [e]  the picks: how often each would be chosen with no bias or groups
 *     [e]  the loads: how often it is chosen
 * A loss has slopes along the first two. */
#define TFAN_SQUARES_AT(e) (e)
#define TFAN_PICKS_AT(e) ((e) + 1)
#define TFAN_LOADS_AT(e) (2 * (e) + 1)
#define TFAN_SUMS_WIDTH(e) (3 * (e) + 1)
#define TFAN_SLOPES_WIDTH(e) TFAN_PICKS_AT(e)

/* The experts are those with the largest score + bias, best first. Ties go to the lower index, and
 * a NaN is the largest, so they are always distinct. Sums are taken in a fixed order. */
typedef struct {
    tfan_row_shape shape; /* tokens, and experts */
    tfan_rows logits;
    tfan_vector bias; /* optional */
    tfan_route_options options;
    tfan_expert_groups groups;
    tfan_route_batch batch;

    int32_t *experts; /* result [tokens, top_k] */
    float *weights;   /* result [tokens, top_k]; or NULL, for the next two */
    void *probs;      /* result [tokens, experts] in logits' dtype: the weights, or 0 */
    uint8_t *map;     /* result [tokens, experts]: 1 where chosen, or 0 */
    float *sums;      /* result [sequences, TFAN_SUMS_WIDTH] */
} tfan_route_fwd_params;

typedef struct {
    tfan_row_shape shape;
    tfan_rows logits;
    tfan_route_options options;
    tfan_route_batch batch;
    const int32_t *experts; /* one that is out of range counts for nothing */

    /* At most one, laid out as its result. */
    const float *dweights;
    const void *dprobs;
    /* If there are sequences: tfan_balance_loss's slopes, and the gradient of its loss. */
    const float *slopes, *dloss;

    void *dlogits; /* result [tokens, experts] in logits' dtype */
} tfan_route_bwd_params;

typedef enum {
    TFAN_BATCH_BALANCE,
    TFAN_SEQUENCE_BALANCE,
    TFAN_GLOBAL_BALANCE,
    TFAN_Z_LOSS,
    TFAN_ROUTER_LOSSES
} tfan_router_loss;

/* A rank's share of Megatron's losses. Each balance is
 *     experts / (top_k * tokens^2) * the sum over experts of picks * probabilities
 * with this rank's probabilities, and the picks and tokens of the ranks that share its sequences.
 * It is taken over them all, or for each and averaged, or with the picks of all ranks, averaged
 * over the calls so far. The z-loss is the mean of logsumexp^2, over `ranks`. */
typedef struct {
    int64_t sequences, experts, top_k;
    const float *sums;
    const float *shared_sums; /* `sums`, added up over `ranks` ranks */
    int64_t ranks;

    /* For the global balance alone. */
    const float *global_picks;  /* [experts], of all sequences and ranks */
    const float *earlier_picks; /* [experts], the sum of earlier calls' */
    const float *earlier_calls; /* [1] */

    float coefficients[TFAN_ROUTER_LOSSES]; /* 0 leaves one out */
    bool per_token;                         /* multiplies each by the tokens that it stands for */
    int64_t repeats; /* how often a step runs this router: divides all but the z-loss's gradient */

    float *loss;    /* result [1]: the sum of the losses, with their coefficients */
    float *metrics; /* result [TFAN_ROUTER_LOSSES]: each alone, with neither that nor `ranks` */
    float *slopes;  /* result [sequences, TFAN_SLOPES_WIDTH] */
} tfan_balance_params;

/* For the gradients of logits = x weight^T, as 16-bit products that lose next to nothing:
 * dx = parts doubled, and dweight is the sum of each pair of rows of parts^T x. All are dense. */
typedef struct {
    int64_t tokens, experts, features;
    tfan_dtype dtype; /* of all but dlogits: bf16 or fp16 */
    const float *dlogits;
    const void *weight;
    void *parts;   /* result [tokens, experts, 2]: dlogits rounded, and then the rest of it */
    void *doubled; /* result [experts, 2, features]: each row twice; optional */
} tfan_gating_factors_params;

/* Every call checks its numbers so. `groups` may be NULL. */
TFAN_API tfan_status tfan_check_route(int64_t experts, const tfan_route_options *options,
                                      const tfan_expert_groups *groups);

TFAN_API tfan_status tfan_route_fwd_workspace(const tfan_route_fwd_params *p,
                                              const tfan_device *device, size_t *bytes);
TFAN_API tfan_status tfan_route_fwd(const tfan_route_fwd_params *p, const tfan_device *device,
                                    tfan_workspace workspace);
TFAN_API tfan_status tfan_route_bwd(const tfan_route_bwd_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_balance_loss(const tfan_balance_params *p, const tfan_device *device);
TFAN_API tfan_status tfan_gating_factors(const tfan_gating_factors_params *p,
                                         const tfan_device *device);

#endif
