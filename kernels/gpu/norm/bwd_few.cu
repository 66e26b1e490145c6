/* The backward of the norms for few rows, where partial sums would outweigh the rows themselves.
 *
 * In the first kernel a team has one row. It writes dx and the row's statistics, with which a
 * second kernel goes down the columns of s and dy for the weight gradients. A lone row needs no
 * second kernel. */
#include "bwd.cuh"
#include "gpu/rows/column_sum.cuh"

enum { UNWANTED = 0xFF };

/* A result's dtype, or UNWANTED. It is read here, since each read at a kernel's end stalls it. */
DEVICE_FN uint32_t early_dtype(tfan_vector result) {
    uint32_t dtype = result.data ? (uint32_t)result.dtype : (uint32_t)UNWANTED;
    make_opaque(&dtype);
    return dtype;
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE, int ELEMENTS>
static __global__ void __launch_bounds__(ROW_MAX_THREADS, 1)
    norm_bwd_rows(KERNEL_ARGS(norm_bwd_few_args) a) {
    constexpr int N = PACKET<T>, ITEMS = ELEMENTS / N;
    constexpr bool LATE_DSUM = LOADS_DSUM_LATE<CENTRE, ELEMENTS>;
    pdl_launch_dependents_early<ELEMENTS>();
    const int job = job_of_block(a.plan);
    const tfan_norm_bwd_params *p = &a.p[job];
    row_team team = join_job(a.plan, job);
    const row_share share = share_of_row<N>(&team, &p->norm.shape, (uint32_t)team.number);
    const void *s_start = share_start<R>(&p->s, share), *dy_start = share_start<T>(&p->dy, share);
    const void *dsum_start = LATE_DSUM ? s_start : share_start<R>(&p->dsum, share);
    const void *weight_start = vector_start(p->norm.weight, share);
    void *dx_start = share_start<T>(&p->dx, share);
    void *dweight_start = opaque_address(vector_start(p->dweight, share));
    void *dbias_start = CENTRE ? opaque_address(vector_start(p->dbias, share)) : dweight_start;
    const uint32_t dweight_dtype = early_dtype(p->dweight);
    const uint32_t dbias_dtype = CENTRE ? early_dtype(p->dbias) : (uint32_t)UNWANTED;
    saved_stats *stats = a.stats[job];
    const norm_constants constants = early_constants(&p->norm);
    wait_with_addresses(s_start, dy_start, dsum_start, weight_start, dx_start, dweight_start,
                        dbias_start, stats);
    pdl_launch_dependents();

    packet<R, N> stored_s[ITEMS], dsum[ITEMS];
    packet<T, N> stored_dy[ITEMS];
    float c[ITEMS][N], dy[ITEMS][N], gain[ITEMS][N];
    load_share(stored_s, s_start, share);
    load_share(stored_dy, dy_start, share);
    if (!LATE_DSUM && p->dsum.data) load_share(dsum, dsum_start, share);
    load_gain_share(gain, &p->norm, weight_start, share);
    UNROLL for (int item = 0; item < ITEMS; item++) {
        unpack(c[item], stored_s[item]);
        unpack(dy[item], stored_dy[item]);
    }
    const row_terms terms = centred_terms<CENTRE>(&team, constants, share, c, dy, gain);
    const auto fetch_dsum = [&] {
        if (LATE_DSUM) load_share(dsum, share_start<R>(&p->dsum, share), share);
    };
    store_input_gradients<T, CENTRE, true>(p, dx_start, share, c, dy, gain, dsum, fetch_dsum,
                                           terms);

    if (stats) {
        if (team.rank == 0 && has_packet(share, 0))
            *(float4 *)&stats[(uint32_t)team.number] =
                make_float4(terms.stats.rstd, terms.stats.mean, terms.shift, 0);
        return;
    }
    if (dbias_dtype != UNWANTED)
        store_vector_share(dbias_start, (tfan_dtype)dbias_dtype, share, dy);
    UNROLL for (int i = 0; i < ELEMENTS; i++)
        dy[i / N][i % N] *= normalised<CENTRE>(c[i / N][i % N], terms.stats);
    if (dweight_dtype != UNWANTED)
        store_vector_share(dweight_start, (tfan_dtype)dweight_dtype, share, dy);
}

template <tfan_dtype T, tfan_dtype R, bool CENTRE>
static __global__ void __launch_bounds__(COLUMN_THREADS, 4)
    norm_bwd_columns(KERNEL_ARGS(norm_bwd_few_args) a) {
    constexpr int N = COLUMN_PACKET, ROWS = FEW_ROWS / COLUMN_ROWS, RESULTS = CENTRE ? 2 : 1;
    const int job = (int)blockIdx.x >= a.column_blocks[0];
    const int block = (int)blockIdx.x - job * a.column_blocks[0], column = column_of_thread(block);
    const tfan_norm_bwd_params *p = &a.p[job];
    const int cols = (int)p->norm.shape.cols;
    const row_share columns = {0, 0, 0, (uint32_t)column, 0, cols - column};
    const tfan_vector total =
        total_of_thread(CENTRE && threadIdx.x >= COLUMN_SPAN ? p->dbias : p->dweight, block, cols);
    const saved_stats *stats_start = a.stats[job] + first_row_of_thread();
    const void *s_start[ROWS], *dy_start[ROWS];
    bool has_row[ROWS];
    UNROLL for (int i = 0; i < ROWS; i++) {
        const row_share share =
            share_in_row(columns, &p->norm.shape, first_row_of_thread() + i * COLUMN_ROWS);
        s_start[i] = share_start<R>(&p->s, share);
        dy_start[i] = share_start<T>(&p->dy, share);
        has_row[i] = has_packet(share, 0);
    }
    wait_with_addresses(s_start[ROWS - 1], dy_start[ROWS - 1], stats_start, total.data);
    pdl_launch_dependents();

    float s[ROWS][N], dy[ROWS][N], saved[ROWS][4], sums[RESULTS][N] = {};
    UNROLL for (int i = 0; i < ROWS; i++) {
        unpack(s[i], load_packet<R, N>(s_start[i], 0, has_row[i]));
        unpack(dy[i], load_packet<T, N>(dy_start[i], 0, has_row[i]));
        unpack(saved[i], load_packet<TFAN_F32, 4>(stats_start + i * COLUMN_ROWS, 0, has_row[i]));
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
        const saved_stats row = {saved[i][0], saved[i][1], saved[i][2], 0};
        UNROLL for (int j = 0; j < N; j++) {
            const float c = CENTRE ? s[i][j] - row.shift : s[i][j];
            sums[0][j] += dy[i][j] * normalised<CENTRE>(c, {row.mean, row.rstd, false});
            if (CENTRE) sums[RESULTS - 1][j] += dy[i][j];
        }
    }
    store_column_sums(total, sums);
}

// clang-format off
#define ROWS(T, R, CENTRE, ELEMENTS) \
    {NORM_KEY(T, R, CENTRE), ELEMENTS, ROW_MAX_THREADS, \
     (const void *)norm_bwd_rows<T, R, CENTRE, ELEMENTS>},
#define ROW_VARIANTS(...) ROWS(__VA_ARGS__, 8) ROWS(__VA_ARGS__, 16)
#define COLUMN_VARIANT(...) \
    {NORM_KEY(__VA_ARGS__), 0, COLUMN_THREADS, (const void *)norm_bwd_columns<__VA_ARGS__>},
// clang-format on

const row_variant norm_bwd_row_variants[] = {FOR_EACH_NORM_KIND(ROW_VARIANTS){}};
const row_variant norm_bwd_column_variants[] = {FOR_EACH_NORM_KIND(COLUMN_VARIANT){}};
