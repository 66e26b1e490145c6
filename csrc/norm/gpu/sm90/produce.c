#include "produce.h"

#include "rows/gpu/plan.h"

enum {
    /* Of the measured operands. Larger bands would leave L2 between their two reads. */
    MOST_BAND_BYTES = 4 << 20,
    /* So much more is measured before a band's first tile, which then seldom has to wait. */
    LAG_BYTES = 2 << 20,
    MOST_ROWS = 1 << 30,
};

static int measured_operands(const norm_produce_args *args) {
    return args->operands[1].data ? 2 : 1;
}

static bool suits(const tfan_rows *rows, tfan_dtype dtype) {
    return !rows->data || (rows->dtype == dtype && rows_in_packets(rows, dtype));
}

bool norm_produce_takes(const norm_produce_args *args, const tfan_rows *result) {
    const tfan_row_shape *shape = &args->norm.shape;
    const tfan_dtype dtype = args->operands[0].dtype;
    const int64_t band_bytes =
        ceil_div(shape->cols, QUANT_TILE) * TILE_BYTES * measured_operands(args);
    bool takes = dtype != TFAN_F32 && shape->fold[0] == 0 && shape->rows <= MOST_ROWS &&
                 shape->cols % packet_elements(dtype) == 0 && band_bytes <= MOST_BAND_BYTES;
    for (int i = 0; i < NORM_OPERANDS; i++) takes &= suits(&args->operands[i], dtype);
    return takes && suits(&args->sum, dtype) && suits(result, dtype) &&
           vector_in_packets(&args->norm.weight, dtype);
}

/* The separate kernels run closer to the memory's speed, and pass a small result through L2. So the
 * fused one needs to save enough bytes. From benchmarks/norms_fp8.py on an H100, these are the
 * smallest results with which it wins, as the microseconds that memory takes to deliver them. */
bool norm_produce_pays(const norm_produce_args *args, const tfan_rows *result,
                       const tfan_quantize_request *request, const gpu_facts *facts) {
    enum { NO_SIZE = 1 << 20 };
    static const struct least_us {
        int casting, tensorwise, rowwise;
    } forward = {4, 4, 9}, adding = {9, 18, NO_SIZE}, backward = {9, 9, NO_SIZE},
      keeping_dx = {NO_SIZE, 9, NO_SIZE};
    const struct least_us *least = args->is_backward ? (result->data ? &keeping_dx : &backward)
                                   : args->sum.data  ? &adding
                                                     : &forward;
    const tfan_scaling scaling = request->y.scaling;
    const int64_t us = scaling >= TFAN_PER_BLOCK || request->given_amax ? least->casting
                       : scaling == TFAN_PER_TENSOR                     ? least->tensorwise
                                                                        : least->rowwise;
    const tfan_row_shape *shape = &args->norm.shape;
    return shape->rows * shape->cols * dtype_bytes(args->operands[0].dtype) >=
           us * facts->bytes_per_us;
}

/* A band is measured in as many parts as it has tiles, rounded down to a power of two. */
static void plan_blocks(norm_produce_args *args) {
    const tile_grid tiles = tiles_of_source(&args->job.p);
    args->bands = (uint32_t)tiles.down;
    args->across = (uint32_t)tiles.across;
    args->parts = 1;
    args->team_log2 = 1;
    for (; 2 * args->parts <= args->across; args->parts *= 2) args->team_log2++;
    args->lag = args->parts + LAG_BYTES / TILE_BYTES / measured_operands(args);
}

static tfan_status clear(tfan_workspace first, tfan_workspace second, const tfan_device *device) {
    const clear_words_args args = {first.data, second.data,
                                   (int64_t)(first.bytes / sizeof(uint32_t)),
                                   (int64_t)(second.bytes / sizeof(uint32_t))};
    const gpu_launch launch = {
        .kernel = clear_words_kernel,
        .args = &args,
        .blocks = ceil_div(max_i64(args.first_words, args.second_words), QUANT_THREADS),
        .threads = QUANT_THREADS,
        .pdl = true};
    return gpu_run(&launch, device);
}

tfan_status norm_produce_sm90(norm_produce_args *args, tfan_accumulation accumulation,
                              const production *plan, scratch_divider divider,
                              const tfan_device *device, scratch memory) {
    const tfan_row_shape *shape = &args->norm.shape;
    const bool centres = args->norm.subtract_mean;
    args->job = plan->job;
    plan_blocks(args);

    partial_sum_args sums = {0};
    for (int i = 0; i < COLUMN_SUMS; i++) {
        if (!args->column_sums[i].data) continue;
        float *partials = take_scratch(&divider, args->bands * partial_row_stride(shape->cols) *
                                                     (int64_t)sizeof(float));
        sums.sums[i] = (partial_sum){.result = args->column_sums[i],
                                     .partials = partials,
                                     .rows = (int)args->bands,
                                     .cols = (int)shape->cols,
                                     .accumulation = accumulation};
        args->column_sums[i] = (tfan_vector){partials, TFAN_F32};
    }
    /* The count follows the terms. */
    const int64_t words = shape->rows * term_words(centres, args->is_backward);
    const int64_t zeroed = (words + 1) * (int64_t)sizeof(uint32_t);
    args->terms = take_scratch(&divider, zeroed);
    CLAIM_SCRATCH(memory, divider.used);
    args->started = args->terms + words;

    const int tiles = args->is_backward ? NORM_OPERANDS : measured_operands(args);
    const gpu_launch launch = {
        .kernel = norm_produce_kernels[plan->job.p.dtype == TFAN_F16][centres][args->is_backward],
        .args = args,
        .blocks = (int64_t)args->bands * args->across + args->lag,
        .threads = QUANT_THREADS,
        .shared_bytes = SLOT_BYTES + tiles * TILE_BYTES,
        .pdl = true};
    TRY(clear((tfan_workspace){args->terms, (size_t)zeroed}, plan->maxima, device));
    TRY(gpu_run(&launch, device));
    TRY(add_up_partials(sums, device));
    return finish_production(plan, device);
}
