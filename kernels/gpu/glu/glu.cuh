/* A gated linear unit's work on a thread's piece of a row.
 *
 * The piece at `column` has a packet from each side. Interleaved rows give two packets of pairs:
 * - in a forward the two that make y's packet, which lie next to each other;
 * - in a backward those at `column` in each half of the row, so that a warp's stores to dh fill
 *   whole sectors. Rows that are not interleaved then hold the piece in two half packets. */
#pragma once

#include "gpu/common/glu.cuh"
#include "gpu/common/staged_tile.cuh"
#include "kernels.h"

/* ---- Tiles ----
 *
 * They go last to first. The inputs' end is what their GEMM has left in the cache, and the
 * result's start is what the next kernel reads first. */

DEVICE_FN corner corner_of_block(const glu_args &a, uint32_t block) {
    const uint32_t number = gridDim.x - 1 - block;
    return {(int64_t)(number / a.across) * QUANT_TILE, (int64_t)(number % a.across) * QUANT_TILE};
}

/* Outside the matrix a thread loads the nearest piece. */
template <tfan_dtype T> DEVICE_FN int loaded_column(const glu_job &job, corner tile) {
    return min((int)tile.col + my_packet<T>() * PACKET<T>, (int)job.shape.cols - PACKET<T>);
}

DEVICE_FN float *partials_of(const glu_args &a, int64_t first_row) {
    return a.partials + first_row / QUANT_TILE * partial_row_stride(result_cols(&a.job));
}

/* ---- Pieces ---- */

/* The inputs, or in their place the results. */
template <tfan_dtype T> struct glu_piece {
    x_packet<T> sides[SIDES], dy;
};

/* Word `which` of the two that pairs (a, b) give when they are parted into sides. The same puts the
 * sides' words together again. */
template <tfan_dtype T> DEVICE_FN uint32_t exchanged(uint32_t a, uint32_t b, int which) {
    if (T == TFAN_F32) return which ? b : a;
    return __byte_perm(a, b, which ? 0x7632 : 0x5410);
}

template <tfan_dtype T, bool INTO_PAIRS> DEVICE_FN void rearrange(x_packet<T> (&sides)[SIDES]) {
    const x_packet<T> from[] = {sides[0], sides[1]};
    UNROLL for (int i = 0; i < 4; i++) {
        const uint32_t *pairs = from[i / 2].words + i % 2 * 2;
        UNROLL for (int side = 0; side < SIDES; side++) {
            if (INTO_PAIRS) {
                sides[i / 2].words[i % 2 * 2 + side] =
                    exchanged<T>(from[GATE].words[i], from[UP].words[i], side);
            } else {
                sides[side].words[i] = exchanged<T>(pairs[0], pairs[1], side);
            }
        }
    }
}

/* Of the piece's packet within a packed row. */
template <tfan_dtype T, bool BACKWARD>
DEVICE_FN int packet_column(const glu_job &job, int side, int column) {
    return job.interleaved && !BACKWARD ? 2 * column + side * PACKET<T>
                                        : side * (int)job.shape.cols + column;
}

/* Where a piece starts in each input. */
struct piece_source {
    const void *sides[SIDES], *dy;
};

template <tfan_dtype T, bool BACKWARD>
DEVICE_FN piece_source source_of(const glu_job &job, row_index row, int column) {
    const auto at = [&](const tfan_rows &rows, int if_interleaved) {
        const int64_t index = row_offset(&rows, row) + (job.interleaved ? if_interleaved : column);
        return opaque_address(element_at(rows.data, T, index));
    };
    return {{at(job.inputs[GATE], packet_column<T, BACKWARD>(job, GATE, column)),
             at(job.inputs[UP], packet_column<T, BACKWARD>(job, UP, column))},
            BACKWARD ? at(job.dy, column / 2) : nullptr};
}

/* `down` rows below `start`. Packets' strides have 32 bits. */
template <tfan_dtype T>
DEVICE_FN const void *below(const void *start, const tfan_rows &rows, uint32_t down) {
    return element_at(start, T, (int64_t)((uint64_t)down * (uint32_t)rows.stride[0]));
}

template <tfan_dtype T, bool BACKWARD>
DEVICE_FN glu_piece<T> load_piece(const glu_job &job, piece_source source, uint32_t down) {
    constexpr int N = PACKET<T>;
    glu_piece<T> piece = {};
    UNROLL for (int side = 0; side < SIDES; side++)
        piece.sides[side] =
            load_packet<T, N>(below<T>(source.sides[side], job.inputs[side], down), 0, true);
    /* In halves either way, since a choice of loads would have one wait for the other's registers.
     */
    const int apart = job.interleaved ? (int)job.shape.cols >> 1 : N / 2;
    UNROLL for (int half = 0; BACKWARD && half < 2; half++) {
        const auto part =
            load_packet<T, N / 2>(below<T>(source.dy, job.dy, down), half * apart, true);
        piece.dy.words[2 * half] = part.words[0], piece.dy.words[2 * half + 1] = part.words[1];
    }
    return piece;
}

template <tfan_dtype T, bool BACKWARD>
DEVICE_FN x_packet<T> load_bias(const glu_job &job, int side, int column) {
    return load_packet<T, PACKET<T>>(job.bias, packet_column<T, BACKWARD>(job, side, column),
                                     job.bias);
}

template <tfan_dtype T, bool BACKWARD, glu_form FORM, typename Bias>
DEVICE_FN void evaluate_packets(const glu_job &job, glu_piece<T> *piece, Bias bias_of) {
    constexpr int N = PACKET<T>;
    float values[SIDES][N], dy[N];
    unpack(values[GATE], piece->sides[GATE]), unpack(values[UP], piece->sides[UP]);
    unpack(dy, piece->dy);
    if (FORM != GLU_PLAIN) {
        x_packet<T> stored[] = {bias_of(GATE), bias_of(UP)};
        if (job.interleaved) rearrange<T, false>(stored);
        UNROLL for (int side = 0; side < SIDES; side++) {
            float bias[N];
            unpack(bias, stored[side]);
            UNROLL for (int i = 0; i < N; i++)
                values[side][i] += bias[i];
        }
    }
    UNROLL for (int i = 0; i < N; i++) {
        const glu_results r = evaluate<FORM>(&job.formula, values[GATE][i], values[UP][i], dy[i]);
        values[GATE][i] = BACKWARD ? r.gradients[GATE] : r.y;
        values[UP][i] = r.gradients[UP];
    }
    piece->sides[GATE] = rounded<T>(values[GATE]);
    if (BACKWARD) piece->sides[UP] = rounded<T>(values[UP]);
}

/* Leaves y's packet, or the gradients' two as they are stored. `bias_of(side)` is load_bias()'s. */
template <tfan_dtype T, bool BACKWARD, typename Bias>
DEVICE_FN void evaluate_with(const glu_job &job, glu_piece<T> *piece, Bias bias_of) {
    if (job.interleaved) rearrange<T, false>(piece->sides);
    if (job.formula.form == GLU_PLAIN) {
        evaluate_packets<T, BACKWARD, GLU_PLAIN>(job, piece, bias_of);
    } else if (job.formula.form == GLU_SIGMOID) {
        evaluate_packets<T, BACKWARD, GLU_SIGMOID>(job, piece, bias_of);
    } else {
        evaluate_packets<T, BACKWARD, GLU_NORMAL>(job, piece, bias_of);
    }
    if (BACKWARD && job.interleaved && job.packs) rearrange<T, true>(piece->sides);
}

template <tfan_dtype T, bool BACKWARD>
DEVICE_FN void evaluate_piece(const glu_job &job, glu_piece<T> *piece, int column) {
    evaluate_with<T, BACKWARD>(job, piece,
                               [&](int side) { return load_bias<T, BACKWARD>(job, side, column); });
}
