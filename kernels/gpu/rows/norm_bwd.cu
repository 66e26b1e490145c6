/* RMSNorm and LayerNorm backward. With h the normalised row and g = dy * gain:
 *
 *     ds = rstd * (g - mean(g) - h * mean(g * h)) + dsum      (RMSNorm has no mean(g))
 *     dweight = sum over rows of dy * h                       dbias = sum over rows of dy
 *
 * The grid is persistent: a team takes every n-th row and sums its share of the weight gradients,
 * and a second kernel adds the shares up. T is the dtype of dy and dx, and R that of s. */
#include "norm.cuh"

/* Over a row of c (see norm.cuh). */
typedef struct {
    float squares, gc, c, g;
} row_sums;

typedef struct {
    row_stats stats;
    float mean_g, mean_gh;
} row_terms;

DEVICE_FN void add_to_sums(row_sums *sums, float c, float g) {
    sums->squares += c * c;
    sums->gc += g * c;
    sums->c += c;
    sums->g += g;
}

template <bool CENTRE>
DEVICE_FN row_terms reduce_terms(row_team *team, const tfan_norm *norm, row_sums sums) {
    if (CENTRE) {
        float values[] = {sums.squares, sums.gc, sums.c, sums.g};
        team_sum(team, values);
        sums = {values[0], values[1], values[2], values[3]};
    } else {
        float values[] = {sums.squares, sums.gc};
        team_sum(team, values);
        sums = {values[0], values[1], 0, 0};
    }
    const row_stats stats = stats_of(norm, sums.c, sums.squares);
    const float share = __fdividef(1, (float)(int)norm->shape.cols);
    return {stats, sums.g * share, (sums.gc - stats.mean * sums.g) * share * stats.rstd};
}

template <bool CENTRE> DEVICE_FN float input_gradient(float g, float h, row_terms terms) {
    return terms.stats.rstd * ((CENTRE ? g - terms.mean_g : g) - h * terms.mean_gh);
}

template <bool CENTRE, int ITEMS, int N>
DEVICE_FN row_terms resident_terms(row_team *team, const tfan_norm *norm,
                                   const float (&c)[ITEMS][N], const float (&dy)[ITEMS][N],
                                   const float (&gain)[ITEMS][N]) {
    row_sums sums = {};
    UNROLL for (int i = 0; i < ITEMS * N; i++)
        add_to_sums(&sums, c[i / N][i % N], dy[i / N][i % N] * gain[i / N][i % N]);
    return reduce_terms<CENTRE>(team, norm, sums);
}

/* Subtracts the mean from a row that is off centre; packets past `cols` stay 0. */
template <int ITEMS, int N>
DEVICE_FN void recentre(const row_team *team, float (&row)[ITEMS][N], int cols, row_stats stats) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const float shift =
            stats.off_centre && packet_column<N>(team, item) < cols ? stats.mean : 0;
        UNROLL for (int i = 0; i < N; i++)
            row[item][i] -= shift;
    }
}

/* Whether any team of the block has a row when this team is at row `number`. */
DEVICE_FN bool block_has_rows(const row_team *team, const tfan_row_shape *shape, int64_t number) {
    return number - team->block_team < shape->rows;
}

template <tfan_dtype W, int ITEMS, int N>
DEVICE_FN void load_gain_as(float (&gain)[ITEMS][N], const tfan_norm *norm, const row_team *team) {
    UNROLL for (int item = 0; item < ITEMS; item++) {
        const int column = packet_column<N>(team, item);
        unpack(gain[item],
               load_packet<W, N>(norm->weight.data, column, column < (int)norm->shape.cols));
        UNROLL for (int i = 0; i < N; i++)
            gain[item][i] = gain_of(norm, gain[item][i]);
    }
}

template <int ITEMS, int N>
DEVICE_FN void load_gain(float (&gain)[ITEMS][N], const tfan_norm *norm, const row_team *team) {
    if (norm->weight.dtype == TFAN_BF16) return load_gain_as<TFAN_BF16>(gain, norm, team);
    if (norm->weight.dtype == TFAN_F16) return load_gain_as<TFAN_F16>(gain, norm, team);
    load_gain_as<TFAN_F32>(gain, norm, team);
}

/* Sums the shares of the block's teams and writes them to the block's row of `partials`. */
template <int ITEMS, int N>
DEVICE_FN void store_partials(tfan_vector partials, const row_team *team, int cols,
                              const float (&shares)[ITEMS][N]) {
    const int block_teams = (int)blockDim.x >> team->team_log2, span = N << team->team_log2;
    void *row = element_at(partials.data, partials.dtype,
                           (int64_t)((int)team->number / block_teams) * cols);
    float *table = (float *)(block_shared_memory() + TEAM_BARRIER_BYTES);
    if (block_teams == 1) {
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const int column = packet_column<N>(team, item);
            store_values(row, partials.dtype, column, column < cols, shares[item]);
        }
        return;
    }
    UNROLL for (int item = 0; item < ITEMS; item++) {
        __syncthreads();
        store_packet(table, (int)threadIdx.x * N, true, rounded<TFAN_F32>(shares[item]));
        __syncthreads();
        for (int i = (int)threadIdx.x; i < span && item * span + i < cols; i += (int)blockDim.x) {
            float sum = 0;
            for (int other = 0; other < block_teams; other++) sum += table[other * span + i];
            store_element(row, partials.dtype, item * span + i, sum);
        }
    }
}

/* Few threads with many elements each spread the cost of addressing and reducing a row. */
template <tfan_dtype T, tfan_dtype R, bool CENTRE, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_FEW_THREADS,
                                         ELEMENTS <= (CENTRE || R == TFAN_F32 ? 8 : 16) ? 2 : 1)
    norm_bwd_resident(KERNEL_ARGS(norm_bwd_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    /* The next row loads while this one is worked on: to registers if there is room, else to L2. */
    constexpr bool HOLDS_NEXT = R != TFAN_F32;
    const int job = job_of_block(a.plan);
    const tfan_norm_bwd_params *p = &a.p[job];
    const tfan_row_shape *shape = &p->norm.shape;
    const bool adds_dsum = !CENTRE && p->dsum.data;
    row_team team = join_job(a.plan, job);
    wait_for_earlier_kernels();
    let_later_kernels_start();

    packet<R, N> stored_s[ITEMS], dsum[ITEMS];
    packet<T, N> stored_dy[ITEMS];
    team_row row = row_numbered(shape, team.number);
    if (HOLDS_NEXT) {
        load_row(stored_s, &p->s, &team, row);
        load_row(stored_dy, &p->dy, &team, row);
    }
    float gain[ITEMS][N], dweight[ITEMS][N] = {}, dbias[ITEMS][N] = {};
    load_gain(gain, &p->norm, &team);

    for (int64_t number = team.number; block_has_rows(&team, shape, number); number += team.teams) {
        if (!HOLDS_NEXT) {
            load_row(stored_s, &p->s, &team, row);
            load_row(stored_dy, &p->dy, &team, row);
        }
        if (adds_dsum) load_row(dsum, &p->dsum, &team, row);
        float c[ITEMS][N], dy[ITEMS][N];
        UNROLL for (int item = 0; item < ITEMS; item++) {
            unpack(c[item], stored_s[item]);
            unpack(dy[item], stored_dy[item]);
        }
        const team_row next = row_numbered(shape, number + team.teams);
        if (HOLDS_NEXT) {
            load_row(stored_s, &p->s, &team, next);
            load_row(stored_dy, &p->dy, &team, next);
        } else {
            prefetch_row<R, ITEMS, N>(&p->s, &team, next);
            prefetch_row<T, ITEMS, N>(&p->dy, &team, next);
        }
        if (adds_dsum) prefetch_row<R, ITEMS, N>(&p->dsum, &team, next);
        /* No more of these threads fit than of those with 32 elements, so L2 makes up the bytes in
         * flight. */
        if (HOLDS_NEXT && ELEMENTS == 24)
            prefetch_row<R, ITEMS, N>(&p->s, &team, row_numbered(shape, number + 2 * team.teams));

        row_terms terms = resident_terms<CENTRE>(&team, &p->norm, c, dy, gain);
        if (CENTRE && any_neighbour(&team, terms.stats.off_centre)) {
            recentre(&team, c, row.cols, terms.stats);
            terms = resident_terms<CENTRE>(&team, &p->norm, c, dy, gain);
        }
        /* A team without a row has zeros, whose rstd is infinite when eps is 0. */
        if (row.cols == 0) terms.stats.rstd = 0;

        float ds[ITEMS][N];
        UNROLL for (int item = 0; item < ITEMS; item++) {
            UNROLL for (int i = 0; i < N; i++) {
                const float h = normalised<CENTRE>(c[item][i], terms.stats);
                dweight[item][i] += dy[item][i] * h;
                dbias[item][i] += dy[item][i];
                ds[item][i] = input_gradient<CENTRE>(dy[item][i] * gain[item][i], h, terms);
            }
        }
        if (adds_dsum) {
            UNROLL for (int item = 0; item < ITEMS; item++) {
                float addend[N];
                unpack(addend, dsum[item]);
                UNROLL for (int i = 0; i < N; i++)
                    ds[item][i] += addend[i];
            }
        }
        if (p->dx.data) store_row<T>(&p->dx, &team, row, ds);
        if (!CENTRE && p->dresidual.data) store_row<R>(&p->dresidual, &team, row, ds);
        row = next;
    }

    if (a.dweight_partials[job].data)
        store_partials(a.dweight_partials[job], &team, (int)shape->cols, dweight);
    if (CENTRE && a.dbias_partials[job].data)
        store_partials(a.dbias_partials[job], &team, (int)shape->cols, dbias);
}

DEVICE_FN void accumulate(tfan_vector partials, int64_t index, float value, bool first) {
    float *sums = (float *)partials.data;
    if (sums) sums[index] = first ? value : sums[index] + value;
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE>
static __global__ void __launch_bounds__(ROW_MAX_THREADS) norm_bwd_streaming(
    KERNEL_ARGS(norm_bwd_args) a) {
    const int job = job_of_block(a.plan);
    const tfan_norm_bwd_params *p = &a.p[job];
    const tfan_row_shape *shape = &p->norm.shape;
    row_team team = join_job(a.plan, job);
    wait_for_earlier_kernels();

    for (int64_t number = team.number; block_has_rows(&team, shape, number); number += team.teams) {
        const team_row row = row_numbered(shape, number);
        const void *s = row_start(&p->s, row.index), *dy = row_start(&p->dy, row.index);
        const float mean = CENTRE ? streamed_mean<R>(&team, s, row.cols) : 0;
        row_sums sums = {};
        for (int column = team.rank; column < row.cols; column += team.size)
            add_to_sums(&sums, load_element(s, R, column) - mean,
                        load_element(dy, T, column) * gain_at(&p->norm, column));
        const row_terms terms = reduce_terms<CENTRE>(&team, &p->norm, sums);

        for (int column = team.rank; column < row.cols; column += team.size) {
            const float h = normalised<CENTRE>(load_element(s, R, column) - mean, terms.stats);
            const float gradient = load_element(dy, T, column);
            float ds = input_gradient<CENTRE>(gradient * gain_at(&p->norm, column), h, terms);
            if (p->dsum.data) ds += load_element(row_start(&p->dsum, row.index), R, column);
            if (p->dx.data) store_element(row_start(&p->dx, row.index), T, column, ds);
            if (p->dresidual.data)
                store_element(row_start(&p->dresidual, row.index), R, column, ds);
            const int64_t share = team.number * row.cols + column;
            accumulate(a.dweight_partials[job], share, gradient * h, number == team.number);
            accumulate(a.dbias_partials[job], share, gradient, number == team.number);
        }
    }
}

// clang-format off
#define RESIDENT(T, R, CENTRE, ELEMENTS) \
    {{T, R, CENTRE}, ELEMENTS, ROW_FEW_THREADS, \
     (const void *)norm_bwd_resident<T, R, CENTRE, ELEMENTS>},
#define VARIANTS(...) \
    {{__VA_ARGS__}, 0, ROW_MAX_THREADS, (const void *)norm_bwd_streaming<__VA_ARGS__>}, \
    RESIDENT(__VA_ARGS__, 8) RESIDENT(__VA_ARGS__, 16) RESIDENT(__VA_ARGS__, 24) RESIDENT(__VA_ARGS__, 32)
// clang-format on

const row_variant norm_bwd_variants[] = {FOR_EACH_NORM_KIND(VARIANTS){}};
