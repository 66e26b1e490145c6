/* Norms fused with collectives: checks a call and hands it to the kernels over peer memory. */
#include "collective/gpu/launch.h"
#include "gpu/collective/kernels.h"
#include "rows/checks.h"

tfan_range tfan_share_of(int64_t rows, int rank, int ranks) {
    if (rows < 0 || rank < 0 || rank >= ranks) return (tfan_range){0};
    const int64_t each = rows / ranks, spare = rows % ranks;
    return (tfan_range){rank * each + min_i64(rank, spare), each + (rank < spare)};
}

/* The limit keeps row numbers within 31 bits. */
static tfan_status check_max_bytes(long long max_bytes) {
    REQUIRE(max_bytes > 0 && max_bytes <= 1ll << 34, TFAN_INVALID,
            "max_bytes is %lld; it must be from 1 to 2^34", max_bytes);
    return success();
}

tfan_status tfan_peer_buffer_bytes(int64_t max_bytes, size_t *bytes) {
    REQUIRE(bytes, TFAN_INVALID, "bytes must not be NULL");
    TRY(check_max_bytes(max_bytes));
    *bytes = sizeof(peer_header) + 2 * (size_t)inbox_bytes(max_bytes);
    return success();
}

tfan_status tfan_check_peers(const tfan_peers *peers) {
    REQUIRE(peers, TFAN_INVALID, "peers must not be NULL");
    REQUIRE(peers->ranks >= 2 && peers->ranks <= TFAN_MAX_PEERS, TFAN_INVALID,
            "the group has %d ranks; peer memory takes from 2 to %d", peers->ranks, TFAN_MAX_PEERS);
    REQUIRE(peers->rank >= 0 && peers->rank < peers->ranks, TFAN_INVALID,
            "rank is %d; it must be from 0 to %d", peers->rank, peers->ranks - 1);
    TRY(check_max_bytes(peers->max_bytes));
    REQUIRE(peers->processors > 0, TFAN_INVALID, "processors is %d; it must be positive",
            peers->processors);
    REQUIRE(peers->timeout_seconds > 0 && peers->timeout_seconds <= 1e9, TFAN_INVALID,
            "timeout is %g; it must be above 0 and at most 1e9 seconds", peers->timeout_seconds);
    for (int rank = 0; rank < peers->ranks; rank++)
        REQUIRE(peers->buffers[rank] && aligned_16(peers->buffers[rank]), TFAN_INVALID,
                "rank %d's buffer is at %p; it must be aligned to 16 bytes and not NULL", rank,
                peers->buffers[rank]);
    return success();
}

tfan_status tfan_check_reduction(int64_t reduction, bool has_add_in, bool has_own_y) {
    REQUIRE(reduction >= TFAN_ALL_REDUCE && reduction <= TFAN_REDUCE_SCATTER, TFAN_INVALID,
            "reduction is %lld; it must be a tfan_reduction", (long long)reduction);
    REQUIRE(reduction == TFAN_REDUCE_SCATTER ? !has_own_y : !has_add_in, TFAN_INVALID,
            "add_in is only for TFAN_REDUCE_SCATTER, and own_y only for the other reductions");
    return success();
}

static bool fits(int64_t rows, int64_t cols, tfan_dtype dtype, const tfan_peers *peers) {
    return peers && cols > 0 && cols <= PEER_MAX_COLS && cols % PEER_PACKET == 0 && rows >= 0 &&
           peers->max_bytes >= 0 && rows <= peers->max_bytes / (cols * dtype_bytes(dtype));
}

bool tfan_reduce_norm_fits(const tfan_reduce_norm_params *p, const tfan_peers *peers) {
    return p && fits(p->norm.shape.rows, p->norm.shape.cols, p->x.dtype, peers);
}

bool tfan_gather_norm_fits(const tfan_gather_norm_params *p, const tfan_peers *peers) {
    return p && fits(p->rows, p->cols, p->x.dtype, peers) &&
           p->q_norm.shape.cols % PEER_PACKET == 0 && p->kv_norm.shape.cols % PEER_PACKET == 0;
}

static tfan_status check_route(bool call_fits, long long rows, long long cols,
                               const tfan_peers *peers, const tfan_device *device) {
    TRY(tfan_check_peers(peers));
    REQUIRE(is_gpu(device), TFAN_UNSUPPORTED, "only GPUs have kernels over peer memory");
    REQUIRE(call_fits, TFAN_UNSUPPORTED,
            "the call has %lld rows of %lld; peer memory takes %lld bytes, in rows of at most %d "
            "whose parts are multiples of %d",
            rows, cols, (long long)peers->max_bytes, PEER_MAX_COLS, PEER_PACKET);
    return success();
}

static tfan_status check_rms_norm(const char *weight_name, const char *eps_name,
                                  const tfan_norm *norm) {
    TRY(check_dtype(weight_name, norm->weight.dtype));
    REQUIRE(norm->shape.cols == 0 || aligned_16(norm->weight.data), TFAN_INVALID,
            "%s is at %p; it must be aligned to 16 bytes", weight_name, norm->weight.data);
    TRY(tfan_check_eps(eps_name, norm->eps));
    REQUIRE(!norm->subtract_mean && !norm->shape.fold[0], TFAN_UNSUPPORTED,
            "collectives take neither LayerNorm nor folded rows");
    return success();
}

/* An operand that is needed has `rows` above 0. */
static tfan_status check_operand(const char *name, const tfan_rows *operand, int64_t rows,
                                 const char *like, tfan_dtype dtype) {
    if (!operand->data && rows == 0) return success();
    TRY(check_rows(name, operand, &(tfan_row_shape){.rows = rows, .cols = 1}, like, dtype));
    REQUIRE(aligned_16(operand->data) && operand->stride[0] * dtype_bytes(dtype) % 16 == 0,
            TFAN_INVALID, "%s is at %p with a stride of %lld; its rows must be aligned to 16 bytes",
            name, operand->data, (long long)operand->stride[0]);
    return success();
}

static tfan_status check_quantized(const char *name, const tfan_block_fp8 *result, int64_t rows) {
    if (!result->data) return success();
    REQUIRE(result->format == TFAN_E4M3 || result->format == TFAN_E4M3_FNUZ, TFAN_INVALID_DTYPE,
            "%s has format %d; it must be TFAN_E4M3 or TFAN_E4M3_FNUZ", name, (int)result->format);
    REQUIRE(aligned_16(result->data) && result->scales && result->scale_stride >= rows,
            TFAN_INVALID,
            "%s must be aligned to 16 bytes, and have scales with a stride of at least %lld", name,
            (long long)rows);
    return success();
}

tfan_status tfan_reduce_norm(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                             const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_dtype("x", p->x.dtype));
    const int64_t rows = p->norm.shape.rows;
    TRY(check_route(tfan_reduce_norm_fits(p, peers), rows, p->norm.shape.cols, peers, device));
    TRY(tfan_check_reduction(p->reduction, p->add_in.data != NULL, p->own_y.data != NULL));
    const bool scatters = p->reduction == TFAN_REDUCE_SCATTER;
    const tfan_dtype dtype = p->x.dtype, sum_dtype = p->sum.dtype;
    REQUIRE(sum_dtype == dtype || sum_dtype == TFAN_F32, TFAN_INVALID_DTYPE,
            "sum must be float32 or have x's dtype, %s", dtype_name(dtype));

    const int64_t own = tfan_share_of(rows, peers->rank, peers->ranks).count;
    TRY(check_rms_norm("weight", "eps", &p->norm));
    TRY(check_operand("x", &p->x, rows, "x", dtype));
    TRY(check_operand("add_in", &p->add_in, 0, "x", dtype));
    TRY(check_operand("residual", &p->residual, 0, "sum", sum_dtype));
    TRY(check_operand("sum", &p->sum, p->reduction == TFAN_ALL_REDUCE ? rows : own, "sum",
                      sum_dtype));
    TRY(check_operand("y", &p->y, 0, "x", dtype));
    TRY(check_operand("own_y", &p->own_y, 0, "x", dtype));
    TRY(check_quantized("quantized_y", &p->quantized_y, scatters ? own : rows));
    if (runs_on_gpu(device) && rows > 0) return reduce_norm_gpu(p, peers, device);
    return success();
}

tfan_status tfan_gather_norm(const tfan_gather_norm_params *p, const tfan_peers *peers,
                             const tfan_device *device) {
    TRY(check_call(p, device));
    TRY(check_dtype("x", p->x.dtype));
    TRY(check_route(tfan_gather_norm_fits(p, peers), p->rows, p->cols, peers, device));
    const long long q_cols = p->q_norm.shape.cols, kv_cols = p->kv_norm.shape.cols;
    REQUIRE(q_cols >= 0 && kv_cols >= 0 && kv_cols <= p->cols - q_cols, TFAN_INVALID,
            "q has %lld columns and kv %lld; together they must have at most the matrix's %lld",
            q_cols, kv_cols, (long long)p->cols);

    const tfan_dtype dtype = p->x.dtype;
    const int64_t own = tfan_share_of(p->rows, peers->rank, peers->ranks).count;
    TRY(check_rms_norm("q's weight", "q's eps", &p->q_norm));
    TRY(check_rms_norm("kv's weight", "kv's eps", &p->kv_norm));
    TRY(check_operand("x", &p->x, own, "x", dtype));
    TRY(check_operand("gathered", &p->gathered, p->rows, "x", dtype));
    TRY(check_operand("q", &p->q, 0, "x", dtype));
    TRY(check_operand("raw_kv", &p->raw_kv, 0, "x", dtype));
    TRY(check_quantized("quantized_q", &p->quantized_q, p->rows));
    if (runs_on_gpu(device) && p->rows > 0) return gather_norm_gpu(p, peers, device);
    return success();
}
