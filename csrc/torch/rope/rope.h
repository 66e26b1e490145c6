// RoPE's arguments, their checks, and their way to the C API.
#pragma once

#include <bit>

#include "common/glue.h"

namespace turbofan::rope {

// The private operators take these as one `int[]`.
struct Options {
    int64_t pairs = TFAN_ROPE_HALVES, first = 0, zero_centered = 0;
    int64_t sequence_first = 0; // heads are [s, b, h, d]
    // If not 0, q is a fused projection: each of its heads is that many of q's, then one of k's and
    // one of v's.
    int64_t group_queries = 0;
    int64_t cp_rank = 0, cp_size = 0, start = TFAN_ROPE_RESTART;

    using Packed = std::array<int64_t, 8>;

    [[nodiscard]] Packed pack() const { return std::bit_cast<Packed>(*this); }
    static Options unpack(at::IntArrayRef packed);
};

// What both passes need beside the heads. Any of the tensors may be absent.
struct Rotation {
    Tensor cos, sin; // [rows, r / 2] or [b, rows, r / 2]. With no sin, cos holds angles: [..., r]
    Tensor positions, offsets;
    double scale;
    std::optional<double> eps; // asks for the norms
    Options options;
};

// Each is q's, k's or v's own tensor, but for x and dx of a fused projection, which all three
// share.
struct Part {
    Tensor x, y, dy, dx, weight, dweight;
};

using Parts = std::array<Part, TFAN_ROPE_PARTS>;

// `heads` are one part's own, as y is.
void check_heads(const char *name, const Tensor &heads, const char *weight_name,
                 const Tensor &weight, const Rotation &rotation);
// The same device, dtype and shape, but for the number of heads.
void check_like_heads(const char *name, const Tensor &heads, const char *like, const Tensor &other);

// A part that has no y, or in the backward no dy, is left out.
void run(Parts &parts, const Rotation &rotation, bool backward,
         tfan_accumulation accumulation = {});

} // namespace turbofan::rope
