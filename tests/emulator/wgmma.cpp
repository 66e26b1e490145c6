/* Warpgroup products. Each warp computes its own 16 rows: mostly at the wait that needs them, and
 * sometimes at the commit, so operands and accumulators must be left alone all the time between.
 *
 * Before the swizzle, with `outer` counting M or N, an operand's element is at
 *
 *     start + 128 * outer + 2 * k                                       K-major
 *     start + 128 * k + 2 * (outer % 64) + leading * (outer / 64)       transposed (MN-major)
 *
 * An FP8 operand is K-major, and has 32 elements in the bytes that hold 16 of the others. */
#include <algorithm>
#include <cstring>
#ifdef __F16C__
#include <immintrin.h>
#endif

#include "machine.h"

namespace emulator {
namespace {

constexpr int ROWS = 16, DEPTH = 16, MAX_WIDTH = 256, PANEL = 64;

/* Rows are innermost in the accumulator and in A, so that they fill vectors however B lies. */
union Column {
    float rows[ROWS];
    Floats halves[2];
};

/* The `count` rows or columns from `first` on of an operand in shared memory. */
struct Operand {
    uint32_t start, leading;
    int first, count;
    bool transposed;

    Operand(uint32_t descriptor, int first, int count, bool transposed)
        : start((descriptor & 0x3FFF) * 16), leading((descriptor >> 16 & 0x3FFF) * 16),
          first(first), count(count), transposed(transposed) {}

    uint32_t address(int outer, int k) const {
        outer += first;
        return transposed ? start + LINE_BYTES * k + outer % PANEL * 2 + outer / PANEL * leading
                          : start + LINE_BYTES * outer + 2 * k;
    }

    /* Visits the whole lines that it lies in. */
    template <typename Visit> void for_spans(Visit visit) const {
        for (int outer = 0; outer < count; outer += transposed ? PANEL : count)
            visit(Span{address(outer, 0) & -LINE_BYTES, (transposed ? DEPTH : count) * LINE_BYTES});
    }
};

Operand left_of(const ProductForm &form, const Warp &warp) {
    return {form.a, warp.index % GROUP_WARPS * ROWS, form.a_in_registers ? 0 : ROWS,
            form.a_transposed};
}

Operand right_of(const ProductForm &form) { return {form.b, 0, form.width, form.b_transposed}; }

void widen_eight(const void *from, tfan_dtype dtype, float *to) {
    uint16_t bits[8];
    memcpy(bits, from, sizeof bits);
#if defined(__F16C__) && defined(__AVX2__)
    const __m128i packed = _mm_loadu_si128((const __m128i *)bits);
    _mm256_storeu_ps(to, dtype == TFAN_F16
                             ? _mm256_cvtph_ps(packed)
                             : (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(packed), 16));
#else
    for (int i = 0; i < 8; i++)
        to[i] = dtype == TFAN_F16 ? (float)__builtin_bit_cast(Half, bits[i])
                                  : __builtin_bit_cast(float, (uint32_t)bits[i] << 16);
#endif
}

/* Gives [outer][DEPTH], or [DEPTH][MAX_WIDTH] when transposed. */
void read_operand(const Operand &operand, tfan_dtype dtype, float *to) {
    const uint32_t first_line = operand.start & -LINE_BYTES;
    const uint8_t *memory = machine.block->shared.at({first_line, 0}, LINE_BYTES, "wgmma");
    const auto read = [&](int outer, int k, int index) {
        widen_eight(memory + (swizzled(operand.address(outer, k)) - first_line), dtype, to + index);
    };
    for (int outer = 0; outer < operand.count; outer += operand.transposed ? 8 : 1) {
        if (operand.transposed)
            for (int k = 0; k < DEPTH; k++) read(outer, k, k * MAX_WIDTH + outer);
        else
            for (int k = 0; k < DEPTH; k += 8) read(outer, k, outer * DEPTH + k);
    }
}

template <bool TRANSPOSED> float element(const float *operand, int outer, int k) {
    return operand[TRANSPOSED ? k * MAX_WIDTH + outer : outer * DEPTH + k];
}

/* Visits a lane's registers and their places: those of an accumulator, or A's widened ones. */
template <typename Visit> void for_registers(Column *columns, int width, int lane, Visit visit) {
    for (int column = 0; column < width; column += 8)
        for (int i = 0; i < 4; i++)
            visit(column / 2 + i,
                  columns[column + lane % 4 * 2 + i % 2].rows[lane / 4 + i / 2 * 8]);
}

template <bool TRANSPOSED> void accumulate(const Product &product, const Warp &warp, Column *d) {
    const ProductForm &form = product.form;
    alignas(Floats) static float operand[DEPTH * MAX_WIDTH];
    Column a[DEPTH];
    if (form.a_in_registers) {
        for (int lane = 0; lane < LANES; lane++) {
            widen_eight(product.a[lane], form.dtype, operand);
            for_registers(a, DEPTH, lane, [](int i, float &place) { place = operand[i]; });
        }
    } else {
        read_operand(left_of(form, warp), form.dtype, operand);
        for (int k = 0; k < DEPTH; k++)
            for (int row = 0; row < ROWS; row++)
                a[k].rows[row] =
                    (form.a_transposed ? element<true> : element<false>)(operand, row, k);
    }
    read_operand(right_of(form), form.dtype, operand);
    for (int column = 0; column < form.width; column += 4) {
        Floats sums[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) sums[i] = form.add ? d[column + i / 2].halves[i % 2] : Floats{};
        for (int k = 0; k < DEPTH; k++) {
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++)
                sums[i] += a[k].halves[i % 2] * element<TRANSPOSED>(operand, column + i / 2, k);
        }
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) d[column + i / 2].halves[i % 2] = sums[i];
    }
}

/* Gives [outer][E4M3_DEPTH]. */
void read_fp8_operand(const Operand &operand, bool is_e5m2, float *to) {
    const uint32_t first_line = operand.start & -LINE_BYTES;
    const uint8_t *memory = machine.block->shared.at({first_line, 0}, LINE_BYTES, "wgmma");
    for (int outer = 0; outer < operand.count; outer++)
        for (int k = 0; k < E4M3_DEPTH; k += 16)
            (is_e5m2 ? widen_e5m2
                     : widen_e4m3)(memory + (swizzled(operand.address(outer, 0) + k) - first_line),
                                   16, to + outer * E4M3_DEPTH + k);
}

void accumulate_e4m3(const Product &product, const Warp &warp, Column *d) {
    const ProductForm &form = product.form;
    static float operand[E4M3_DEPTH * MAX_WIDTH];
    /* Register r of a lane has four neighbours along K, in row lane / 4 + 8 * (r % 2). */
    for (int lane = 0; form.a_in_registers && lane < LANES; lane++)
        for (int r = 0; r < 4; r++)
            (form.a_is_e5m2 ? widen_e5m2 : widen_e4m3)(
                (const uint8_t *)&product.a[lane][r], 4,
                operand + (lane / 4 + r % 2 * 8) * E4M3_DEPTH + r / 2 * 16 + lane % 4 * 4);
    if (!form.a_in_registers) read_fp8_operand(left_of(form, warp), form.a_is_e5m2, operand);
    Floats a[2][E4M3_DEPTH];
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < E4M3_DEPTH; k++) a[row / 8][k][row % 8] = operand[row * E4M3_DEPTH + k];

    read_fp8_operand(right_of(form), false, operand);
    for (int column = 0; column < form.width; column++)
        for (int half = 0; half < 2; half++) {
            Floats &sums = d[column].halves[half];
            sums = add_e4m3_products(form.add ? sums : Floats{}, a[half],
                                     operand + column * E4M3_DEPTH);
        }
}

/* Computes the groups before `end`. A run of products gathers and scatters its accumulator once. */
void compute_groups(Warp &warp, int end) {
    static Column d[MAX_WIDTH];
    const Product *gathered = nullptr;
    const auto scatter = [&] {
        for (int lane = 0; gathered && lane < LANES; lane++)
            for_registers(d, gathered->form.width, lane,
                          [to = gathered->d[lane]](int i, float place) { to[i] = place; });
    };
    for (Product &product : warp.products) {
        if (product.computed || product.group >= end) continue;
        if (!gathered || gathered->d[0] != product.d[0] ||
            gathered->form.width != product.form.width) {
            scatter();
            gathered = &product;
            for (int lane = 0; product.form.add && lane < LANES; lane++)
                for_registers(d, product.form.width, lane,
                              [from = product.d[lane]](int i, float &place) { place = from[i]; });
        }
        if (product.form.e4m3)
            accumulate_e4m3(product, warp, d);
        else
            (product.form.b_transposed ? accumulate<true> : accumulate<false>)(product, warp, d);
        product.computed = true;
    }
    scatter();
}

void check_operand(const Operand &operand, uint32_t descriptor) {
    if (!operand.count) return;
    const int line_elements =
        operand.transposed ? std::min(operand.first + operand.count, PANEL) : DEPTH;
    if (descriptor & 0xC000C000 || operand.start % 1024 + 2 * line_elements > LINE_BYTES ||
        (operand.transposed && operand.count > PANEL && operand.leading % 1024))
        fault("wgmma's descriptor %08x does not fit a swizzled tile that is aligned to 1024 bytes",
              descriptor);
    operand.for_spans([](Span span) { check_readable(span, "wgmma"); });
}

uint64_t hash_of(const ProductForm &form) {
    uint64_t shape = form.width * 4 + form.dtype;
    for (const bool flag : {form.a_in_registers, form.a_transposed, form.b_transposed, form.add,
                            form.e4m3, form.a_is_e5m2})
        shape = shape * 2 + flag;
    return ((uint64_t)form.a << 32 | form.b) + shape * 0x9E3779B97F4A7C15u;
}

void begin_product(Warp &warp, const ProductForm &form) {
    if (form.width % 8 || form.width > MAX_WIDTH) fault("wgmma has no width %d", form.width);
    if (!warp.wgmma_fenced) fault("a warp's first wgmma comes before any wgmma_fence");
    check_operand(left_of(form, warp), form.a);
    check_operand(right_of(form), form.b);
    warp.products.push_back({.form = form, .group = warp.groups_committed});
    warp.product_history = (warp.product_history + hash_of(form)) * 0x100000001B3u;
}

/* Lanes do not meet at each product, which would be slow; they are counted here instead. */
void check_all_lanes_started(Warp &warp) {
    for (const Thread &thread : warp.threads)
        if (thread.products_started != warp.threads[0].products_started)
            fault("lanes 0 and %d have started different numbers of wgmma", thread.lane);
}

void commit_group(Warp &warp, LaneSet) {
    check_all_lanes_started(warp);
    warp.groups_committed++;
    if (random_below(4) == 0) compute_groups(warp, warp.groups_committed);
}

void retire_groups(Warp &warp, LaneSet) {
    const int end = warp.operands<int>(0);
    compute_groups(warp, end);
    for (; !warp.products.empty() && warp.products.front().group < end; warp.products_retired++)
        warp.products.pop_front();
}

constexpr Collective FENCE = {"wgmma_fence", [](Warp &warp, LaneSet) { warp.wgmma_fenced = true; }},
                     COMMIT = {"wgmma_commit", commit_group}, WAIT = {"wgmma_wait", retire_groups};

constexpr Condition WARPGROUP_COMMITTED = {
    [](const void *first_warp, int groups) {
        return std::all_of((const Warp *)first_warp, (const Warp *)first_warp + GROUP_WARPS,
                           [=](const Warp &warp) { return warp.groups_committed >= groups; });
    },
    [](const void *, int) { return std::string("the rest of the warpgroup to start its wgmma"); }};

} // namespace

void check_no_product_reads(Span span, const char *writer) {
    for (const int index : Members{machine.block->live_warps}) {
        const Warp &warp = machine.block->warps[index];
        const auto check = [&](Span read) {
            if (read.overlaps(span))
                fault("%s writes byte %u of shared memory, which a wgmma of warp %d may still read",
                      writer, std::max(span.start, read.start) - SHARED_START, index);
        };
        for (const Product &product : warp.products) {
            left_of(product.form, warp).for_spans(check);
            right_of(product.form).for_spans(check);
        }
    }
}

void wgmma(const ProductForm &form, float *d, const uint32_t *a) {
    Thread &thread = *machine.thread;
    Warp &warp = *thread.warp;
    const size_t index = thread.products_started++ - warp.products_retired;
    if (index == warp.products.size()) begin_product(warp, form);
    Product &product = warp.products[index];
    if (product.form != form) fault("the lanes of a warp start different wgmma");
    product.d[thread.lane] = d;
    if (a) std::copy_n(a, 4, product.a[thread.lane]);
}

void wgmma_fence() { meet(FENCE, ALL_LANES, nullptr); }
void wgmma_commit() { meet(COMMIT, ALL_LANES, nullptr); }

void wgmma_wait(int pending) {
    const Warp &warp = *machine.thread->warp;
    int end = warp.groups_committed - pending;
    if (machine.warpgroups_in_step && machine.thread->lane == 0)
        wait_until(WARPGROUP_COMMITTED, &warp.block->warps[warp.index & -GROUP_WARPS], end);
    meet(WAIT, ALL_LANES, &end);
}

} // namespace emulator
