/* Quantises attention's operands into the tiles that FP8 variants load; fp8_tiles in kernels.h has
 * their layout. It also finds the extremes that fp8_gate.h goes by.
 * A block takes one tile, and a thread 16 of its rows by 8 columns. */
#include "gpu/attention/elements.cuh"
#include "gpu/common/reduce.cuh"
#include "gpu/ptx/memory.cuh"
#include "gpu/sm90/descriptors.cuh"
#include "kernels.h"
#include "shared/attention_fp8.h"

enum { THREAD_ROWS = 16, ROW_GROUPS = FP8_TILE_ROWS / THREAD_ROWS };

template <tfan_dtype T> struct patch {
    packet<T, 8> rows[THREAD_ROWS];
    int row, column; /* the first of each, within the tile */
};

/* What lies outside the sequence or the head dim stays 0. */
template <tfan_dtype T>
DEVICE_FN void load_patch(patch<T> *p, const fp8_operand *from, attn_span rows, int batch,
                          int head) {
    const uint16_t *line = (const uint16_t *)from->tensor.data + p->column +
                           attn_offset(&from->tensor, batch, rows.start + p->row, head);
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; row++, line += from->tensor.seq_stride)
        p->rows[row] =
            load_packet_once<T>(line, p->row + row < rows.length && p->column < from->dim);
}

/* The scale of the thread's block of rows, of which a tile has two. */
template <tfan_dtype T, int DIM> DEVICE_FN attn_fp8_scale agree_on_scale(const patch<T> *p) {
    const bool is_second = p->row >= ATTN_FP8_BLOCK_ROWS;
    const uint32_t own = largest_in(p->rows);
    uint32_t largest[] = {is_second ? 0 : own, is_second ? own : 0};
    reduce_block<MAX, DIM>(largest);
    return attn_fp8_scale_of(is_second ? largest[1] : largest[0], T);
}

/* Neighbouring lanes share the patch's rows. */
template <tfan_dtype T, int DIM>
DEVICE_FN void raise_squared_length(uint32_t *maximum, const patch<T> *p) {
    uint32_t largest = 0;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; row++) {
        float values[8], sum = 0;
        unpack(values, p->rows[row]);
#pragma unroll
        for (const float value : values) sum = fmaf(value, value, sum);
        largest = max(largest, magnitude_bits(lane_reduction<SUM>(sum, DIM / 8)));
    }
    largest = warp_reduction<MAX>(largest);
    if (lane_index() == 0) atomicMax(maximum, largest);
}

template <tfan_dtype T>
DEVICE_FN float scaled_element(const patch<T> *p, int row, int column, attn_fp8_scale scale) {
    float values[8];
    unpack(values, p->rows[row]);
    return attn_fp8_scaled(values[column], scale);
}

template <tfan_dtype T, int DIM>
DEVICE_FN void store_by_rows(uint8_t *tile, const patch<T> *p, attn_fp8_scale scale) {
    const int line = DIM == 64 ? p->row % 64 : p->column / PANEL_ROW_BYTES * FP8_TILE_ROWS + p->row;
    const int byte = DIM == 64 ? p->row / 64 * 64 + p->column : p->column % PANEL_ROW_BYTES;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; row++) {
        float x[8];
#pragma unroll
        for (int column = 0; column < 8; column++)
            x[column] = scaled_element<T>(p, row, column, scale);
        *(uint64_t *)(tile + line * PANEL_ROW_BYTES + swizzled(row, byte)) =
            pack_fp8x4<TFAN_E4M3>(x[0], x[1], x[2], x[3]) |
            (uint64_t)pack_fp8x4<TFAN_E4M3>(x[4], x[5], x[6], x[7]) << 32;
    }
}

template <tfan_dtype T>
DEVICE_FN void store_by_columns(uint8_t *tile, const patch<T> *p, attn_fp8_scale scale) {
#pragma unroll
    for (int column = 0; column < 8; column++) {
        float x[THREAD_ROWS];
#pragma unroll
        for (int row = 0; row < THREAD_ROWS; row++)
            x[row] = scaled_element<T>(p, row, column, scale);
        *(uint4 *)(tile + p->column * PANEL_ROW_BYTES + swizzled(column, p->row)) =
            make_uint4(pack_fp8x4<TFAN_E4M3>(x[0], x[1], x[8], x[9]),
                       pack_fp8x4<TFAN_E4M3>(x[2], x[3], x[10], x[11]),
                       pack_fp8x4<TFAN_E4M3>(x[4], x[5], x[12], x[13]),
                       pack_fp8x4<TFAN_E4M3>(x[6], x[7], x[14], x[15]));
    }
}

template <tfan_dtype T>
DEVICE_FN void store_rounded(const fp8_operand *to, const patch<T> *p, attn_fp8_scale scale,
                             attn_span rows, int batch, int head) {
    uint16_t *line = (uint16_t *)to->rounded.data + p->column +
                     attn_offset(&to->rounded, batch, rows.start + p->row, head);
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; row++, line += to->rounded.seq_stride) {
        const packet<T, 8> stored = rounded_to_fp8(p->rows[row], scale);
        store_if(p->row + row < rows.length && p->column < to->dim, line,
                 make_uint4(stored.words[0], stored.words[1], stored.words[2], stored.words[3]));
    }
}

template <tfan_dtype T, int DIM>
static __global__ void __launch_bounds__(DIM) attn_fp8_quantize(KERNEL_ARGS(attn_fp8_args) a) {
    const int thread = (int)threadIdx.x;
    int index = OPERAND_Q, tile = (int)blockIdx.x;
#pragma unroll 1
    while (tile > a.operands[index].tiles.zeros) tile -= a.operands[index++].tiles.zeros + 1;
    const fp8_operand *operand = &a.operands[index];
    const fp8_tiles *tiles = &operand->tiles;
    pdl_wait();
    pdl_launch_dependents();

    attn_span rows = {0, 0, 0};
    int batch = 0, head = 0;
    if (tile != tiles->zeros) {
        batch = tile / tiles->in_head / tiles->heads, head = tile / tiles->in_head % tiles->heads;
        rows = span_from_scratch_tile(&operand->side, FP8_TILE_ROWS, batch, tile % tiles->in_head);
        if (rows.length <= 0) return;
    }

    /* Neighbouring threads write one line of the tile. */
    patch<T> p;
    p.row = THREAD_ROWS * (operand->by_columns ? thread % ROW_GROUPS : thread / (DIM / 8));
    p.column = 8 * (operand->by_columns ? thread / ROW_GROUPS : thread % (DIM / 8));
    load_patch(&p, operand, rows, batch, head);
    const attn_fp8_scale scale = agree_on_scale<T, DIM>(&p);
    const bool starts_block = p.column == 0 && p.row % ATTN_FP8_BLOCK_ROWS == 0;
    if (operand->rounded.data) store_rounded<T>(operand, &p, scale, rows, batch, head);
    if (index != OPERAND_DOUT && rows.length > 0) {
        const int group = tiles->heads / a.operands[OPERAND_K].tiles.heads;
        fp8_extremes *extremes = &a.extremes[head / group];
        if (index < OPERAND_V) {
            raise_squared_length<T, DIM>(&extremes->squared_length[index], &p);
        } else if (starts_block && p.row < rows.length) {
            atomicMax(&extremes->scale, magnitude_bits(scale.scale));
            atomicMax(&extremes->inverse_scale, magnitude_bits(scale.inverse));
        }
    }

    uint8_t *bytes = tiles->bytes + (int64_t)tile * FP8_TILE_ROWS * DIM;
    if (operand->by_columns)
        store_by_columns<T>(bytes, &p, scale);
    else
        store_by_rows<T, DIM>(bytes, &p, scale);

    if (!starts_block) return;
    fp8_scales *scales = &tiles->scales[tile];
    const int block = p.row / ATTN_FP8_BLOCK_ROWS;
    if (index >= OPERAND_V) {
        scales->value_scale[block] = scale.scale;
        const float exponent = (float)((int)(f32_bits(scale.scale) >> 23) - 127);
        ((uint16_t *)&scales->value_exponents)[block] = (uint16_t)(f32_bits(exponent) >> 16);
    } else {
        scales->scale[block] = scale.scale;
    }
}

#define VARIANT(T, DIM) {T, DIM, (const void *)attn_fp8_quantize<T, DIM>}
#define VARIANTS(T) VARIANT(T, 64), VARIANT(T, 128), VARIANT(T, 256)

const attn_fp8_variant attn_fp8_sm90_quantizers[] = {VARIANTS(TFAN_BF16), VARIANTS(TFAN_F16), {}};
