/* The backward of the norms for any number of rows. The grid is persistent: a team takes every n-th
 * row and sums its share of the weight gradients, and a second kernel adds those up. */
#include "bwd.cuh"
#include "gpu/common/cores.cuh"
#include "gpu/rows/column_sum.cuh"

/* Kernels that fit in 128 registers can have twice the threads on an SM. */
#define BWD_THREADS(R, CENTRE, ELEMENTS)                                                           \
    ((ELEMENTS) <= ((CENTRE) || (R) == TFAN_F32 ? 8 : 16) ? ROW_MAX_THREADS : ROW_FEW_THREADS)

/* A bound of 384 threads holds a kernel to 168 registers, so that an SM has room for three
 * blocks of 128 rather than two. Of the kernels that would take more, only these do not spill. */
template <tfan_dtype R, bool CENTRE, int ELEMENTS>
constexpr bool SQUEEZED = R != TFAN_F32 && ELEMENTS == (CENTRE ? 16 : 24);

/* Few threads with many elements each spread the cost of addressing and reducing a row. */
template <tfan_dtype T, tfan_dtype R, bool CENTRE, int ELEMENTS>
static __global__ void
__launch_bounds__((SQUEEZED<R, CENTRE, ELEMENTS>) ? 384 : BWD_THREADS(R, CENTRE, ELEMENTS), 1)
    norm_bwd_resident(KERNEL_ARGS(norm_bwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    /* The next row loads while this one is worked on: to registers if there is room, else to L2. */
    constexpr bool HOLDS_NEXT = R != TFAN_F32;
    /* A late load of dsum would come back only after the next row's. A copy needs no registers. */
    constexpr bool LATE_DSUM = LOADS_DSUM_LATE<CENTRE, ELEMENTS>,
                   STAGES_DSUM = LATE_DSUM && HOLDS_NEXT && ELEMENTS == 32;
    __shared__ packet<R, N> staged[ITEMS][STAGES_DSUM ? ROW_FEW_THREADS : 1];
    constexpr bool KEEPS_G = !CENTRE && !SQUEEZED<R, CENTRE, ELEMENTS>;
    const int job = job_of_block(a.plan);
    const tfan_norm_bwd_params *p = &a.p[job];
    const row_plan *plan = &a.plan[job];
    const tfan_row_shape *shape = &p->norm.shape;
    const bool adds_dsum = p->dsum.data;
    row_team team = join_job(a.plan, job);
    row_share share = share_of_row<N>(&team, shape, (uint32_t)team.number);
    const void *s_start = share_start<R>(&p->s, share), *dy_start = share_start<T>(&p->dy, share);
    const row_share columns = share_of_vector<N>(&team, (int)shape->cols);
    const void *weight_start = vector_start(p->norm.weight, columns);
    wait_with_addresses(s_start, dy_start, weight_start);
    pdl_launch_dependents();

    packet<R, N> stored_s[ITEMS], dsum[ITEMS];
    packet<T, N> stored_dy[ITEMS];
    if (HOLDS_NEXT) {
        load_share(stored_s, s_start, share);
        load_share(stored_dy, dy_start, share);
    }
    float gain[ITEMS][N], dweight[ITEMS][N] = {}, dbias[ITEMS][N] = {};
    const norm_constants constants = early_constants(&p->norm);
    load_gain_share(gain, &p->norm, weight_start, columns);

    /* The loop counts the rows of the block's first team, so that all threads agree on its end. */
    for (uint32_t first = team.group * team.block_teams; first < (uint32_t)shape->rows;
         first += team.teams) {
        const uint32_t number = first + team.block_team;
        const row_share next = share_in_row(columns, shape, number + team.teams);
        if (!HOLDS_NEXT) {
            load_share(stored_s, s_start, share);
            load_share(stored_dy, dy_start, share);
        }
        if (!LATE_DSUM && adds_dsum) load_share(dsum, share_start<R>(&p->dsum, share), share);
        chunk_in_flight chunks[ITEMS];
        if (STAGES_DSUM && adds_dsum) {
            const void *start = share_start<R>(&p->dsum, share);
            UNROLL for (int item = 0; item < ITEMS; item++)
                start_chunk(&chunks[item], (uint16_t *)&staged[item][threadIdx.x],
                            (const uint16_t *)packet_at(start, R, share, item),
                            has_packet(share, item));
        }
        const auto fetch_dsum = [&] {
            if constexpr (STAGES_DSUM) {
                cp_async_wait_all();
                UNROLL for (int item = 0; item < ITEMS; item++) {
                    land_chunk(&chunks[item], (uint16_t *)&staged[item][threadIdx.x]);
                    dsum[item] = staged[item][threadIdx.x];
                }
            } else if (LATE_DSUM) {
                load_share(dsum, share_start<R>(&p->dsum, share), share);
            }
        };
        float c[ITEMS][N], dy[ITEMS][N];
        UNROLL for (int item = 0; item < ITEMS; item++) {
            unpack(c[item], stored_s[item]);
            unpack(dy[item], stored_dy[item]);
            if (!HOLDS_NEXT) continue;
            compute_now(c[item]);
            compute_now(dy[item]);
        }
        s_start = share_start<R>(&p->s, next);
        dy_start = share_start<T>(&p->dy, next);
        if (HOLDS_NEXT) {
            load_share(stored_s, s_start, next);
            load_share(stored_dy, dy_start, next);
        } else {
            prefetch_share<R, ITEMS>(&p->s, next);
            prefetch_share<T, ITEMS>(&p->dy, next);
        }
        if (adds_dsum && !STAGES_DSUM) prefetch_share<R, ITEMS>(&p->dsum, next);
        if (HOLDS_NEXT) prefetch_ahead<R, ELEMENTS>(&p->s, shape, &team, plan, first);
        if (HOLDS_NEXT && plan->asks_for_both)
            prefetch_ahead<T, ELEMENTS>(&p->dy, shape, &team, plan, first, LANES);

        row_terms terms = centred_terms<CENTRE>(&team, constants, share, c, dy, gain);
        /* A team without a row has zeros, whose rstd is infinite when eps is 0. */
        if (number >= (uint32_t)shape->rows) terms.stats.rstd = 0;
        UNROLL for (int i = 0; i < ELEMENTS; i++) {
            dweight[i / N][i % N] +=
                dy[i / N][i % N] * normalised<CENTRE>(c[i / N][i % N], terms.stats);
            dbias[i / N][i % N] += dy[i / N][i % N];
        }
        store_input_gradients<T, CENTRE, KEEPS_G>(p, share_start<T>(&p->dx, share), share, c, dy,
                                                  gain, dsum, fetch_dsum, terms);
        share = next;
    }

    if (a.partials[DWEIGHT][job].data)
        store_partials(a.partials[DWEIGHT][job], plan, &team, shape, dweight);
    if (CENTRE && a.partials[DBIAS][job].data)
        store_partials(a.partials[DBIAS][job], plan, &team, shape, dbias);
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE>
static __global__ void __launch_bounds__(ROW_MAX_THREADS) norm_bwd_streaming(
    KERNEL_ARGS(norm_bwd_args) a) {
    const int job = job_of_block(a.plan);
    const tfan_norm_bwd_params *p = &a.p[job];
    const tfan_row_shape *shape = &p->norm.shape;
    row_team team = join_job(a.plan, job);
    pdl_wait();

    for (int64_t number = team.number; number - team.block_team < shape->rows;
         number += team.teams) {
        const team_row row = row_numbered(shape, number);
        const void *s = row_start(&p->s, row.index), *dy = row_start(&p->dy, row.index);
        const float mean = CENTRE ? streamed_mean<R>(&team, s, row.cols) : 0;
        row_sums sums = {};
        for (int column = team.rank; column < row.cols; column += team.size)
            add_to_sums(&sums, load_element(s, R, column) - mean,
                        load_element(dy, T, column) * gain_at(&p->norm, column));
        const row_terms terms = reduce_terms<CENTRE>(&team, constants_of(&p->norm), sums);

        for (int column = team.rank; column < row.cols; column += team.size) {
            const float h = normalised<CENTRE>(load_element(s, R, column) - mean, terms.stats);
            const float gradient = load_element(dy, T, column);
            float ds = input_gradient<CENTRE>(gradient * gain_at(&p->norm, column), h, terms);
            if (p->dsum.data) ds += load_element(row_start(&p->dsum, row.index), R, column);
            if (p->dx.data) store_element(row_start(&p->dx, row.index), T, column, ds);
            if (p->dresidual.data)
                store_element(row_start(&p->dresidual, row.index), R, column, ds);
            const int64_t share = team.number * partial_row_stride(row.cols) + column;
            add_to_partials(a.partials[DWEIGHT][job], share, gradient * h, number == team.number);
            add_to_partials(a.partials[DBIAS][job], share, gradient, number == team.number);
        }
    }
}

// clang-format off
#define RESIDENT(T, R, CENTRE, ELEMENTS) \
    {NORM_KEY(T, R, CENTRE), ELEMENTS, BWD_THREADS(R, CENTRE, ELEMENTS), \
     (const void *)norm_bwd_resident<T, R, CENTRE, ELEMENTS>},
#define VARIANTS(...) \
    {NORM_KEY(__VA_ARGS__), 0, ROW_MAX_THREADS, (const void *)norm_bwd_streaming<__VA_ARGS__>}, \
    RESIDENT(__VA_ARGS__, 8) RESIDENT(__VA_ARGS__, 16) RESIDENT(__VA_ARGS__, 24) RESIDENT(__VA_ARGS__, 32)
// clang-format on

const row_variant norm_bwd_variants[] = {FOR_EACH_NORM_KIND(VARIANTS){}};
