/* RoPE for any head dim, pairs and alignment. It reads single elements, once for each use. */
#include "tile.cuh"

typedef struct {
    const rope_args *args;
    int part;
    const void *source, *x; /* x only where there is a norm */
    const rope_turn *turns;
    float rstd;
} head_state;

DEVICE_FN float gain_at(const head_state *head, int column) {
    const tfan_rope_params *p = &head->args->pass.p;
    const tfan_vector weight = p->parts[head->part].weight;
    return head_gain(p, head->part,
                     weight.data ? load_element(weight.data, weight.dtype, column) : 0);
}

DEVICE_FN float normalised_at(const head_state *head, int column) {
    return load_element(head->x, head->args->pass.p.dtype, column) * head->rstd;
}

DEVICE_FN float before_turn(const head_state *head, int column) {
    if (head->x && !head->args->pass.backward)
        return normalised_at(head, column) * gain_at(head, column);
    return load_element(head->source, head->args->pass.p.dtype, column);
}

DEVICE_FN bool turns_at(const head_state *head, int column) {
    const tfan_rotation *rotation = &head->args->pass.p.rotation;
    return head->part != TFAN_ROPE_V && column >= rotation->first &&
           column < rotation->first + rotation->features;
}

DEVICE_FN float after_turn(const head_state *head, int column) {
    if (!turns_at(head, column)) return before_turn(head, column);
    const rope_pass *pass = &head->args->pass;
    const int first = (int)pass->p.rotation.first, pairs = pair_count(head->args);
    const int feature = column - first;
    const int side = target_is_adjacent(pass) ? feature % 2 : feature >= pairs;
    const int pair = target_is_adjacent(pass) ? feature / 2 : feature - side * pairs;
    const bool adjacent = source_is_adjacent(pass);
    return turned(&head->turns[turn_slot(pair)], side,
                  before_turn(head, first + pair_column(adjacent, pairs, pair, 0)),
                  before_turn(head, first + pair_column(adjacent, pairs, pair, 1)));
}

DEVICE_FN void copy_element(void *to, const void *from, tfan_dtype dtype, int column) {
    if (dtype == TFAN_F32)
        ((uint32_t *)to)[column] = ((const uint32_t *)from)[column];
    else
        ((uint16_t *)to)[column] = ((const uint16_t *)from)[column];
}

/* The whole warp calls this. A team that has no token takes no columns. */
DEVICE_FN void run_head(const rope_args *a, const tile_place *place, rope_token token,
                        bool exists) {
    const tfan_rope_params *p = &a->pass.p;
    const int part = place->head.part, lanes = 1 << a->team_log2, dim = exists ? (int)p->dim : 0;
    const bool normed = is_normed(p, part), norm_backward = normed && a->pass.backward;
    head_state head = {a,
                       part,
                       head_start(source_of(&a->pass, part), p->dtype, token, place->head),
                       normed ? head_start(&p->parts[part].x, p->dtype, token, place->head) : NULL,
                       turns_of(a, place->token),
                       1};
    float squares = 0, gh = 0;
    NO_UNROLL for (int i = place->lane; normed && i < dim; i += lanes)
        squares += normalised_at(&head, i) * normalised_at(&head, i);
    head.rstd = head_rstd(a, squares);
    NO_UNROLL for (int i = place->lane; norm_backward && i < dim; i += lanes) {
        const float term = after_turn(&head, i) * normalised_at(&head, i);
        sums_of_team(a, team_of_thread(a))[i] += term;
        gh += term * gain_at(&head, i);
    }
    const float mean_gh = head_mean(a, gh);

    if (!target_of(&a->pass, part)->data) return;
    void *target = head_start(target_of(&a->pass, part), p->dtype, token, place->head);
    NO_UNROLL for (int i = place->lane; i < dim; i += lanes) {
        float value = after_turn(&head, i);
        if (norm_backward)
            value = norm_gradient(value * gain_at(&head, i), normalised_at(&head, i), head.rstd, 0,
                                  mean_gh);
        if (normed || turns_at(&head, i))
            store_element(target, p->dtype, i, value);
        else
            copy_element(target, head.source, p->dtype, i);
    }
}

static __global__ void __launch_bounds__(ROPE_THREADS, 4) rope_elements(KERNEL_ARGS(rope_args) a) {
    const tile_place place = place_of_thread(&a);
    const bool has_sums = a.pass.backward && a.pass.p.normed;
    for (int i = place.lane; has_sums && place.has_head && i < a.pass.p.dim; i += 1 << a.team_log2)
        sums_of_team(&a, team_of_thread(&a))[i] = 0;
    pdl_wait();
    for (uint32_t number = first_tile(&a); number < a.tiles; number += tile_step(&a)) {
        const rope_tile tile = tile_at(&a, number);
        __syncthreads();
        share_turns(&a, tile);
        __syncthreads();
        const bool exists = place.has_head && place.token < tile.tokens;
        run_head(&a, &place, token_at(&a, tile, exists ? place.token : 0), exists);
    }
    if (has_sums) store_partials(&a);
}

const void *const rope_element_kernel = (const void *)rope_elements;
