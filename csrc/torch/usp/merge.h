// Collects what a ring's blocks give for one result, and merges it in fp32.
#pragma once

#include "attention/staging.h"

namespace turbofan {

// Blocks give parts in the result's own dtype. They wait until there are four, which moves a third
// of the bytes that adding each to an fp32 sum would, and needs no such sum in a small ring.
class Merger {
  public:
    // [batch, seq, heads, dim], and optionally a contiguous [batch, heads, seq]. Without `out`
    // nothing is merged.
    explicit Merger(Tensor out, Tensor lse = {}) : out_(std::move(out)), lse_(std::move(lse)) {}

    // Room for a part with these rows, outermost, as they travel.
    [[nodiscard]] Tensor room(tfan_range rows) const {
        if (!out_.defined()) return {};
        return at::empty({rows.count, out_.size(0), out_.size(2), out_.size(3)}, out_.options())
            .transpose(0, 1);
    }

    // Whatever fills the part has been launched.
    void add(tfan_range rows, const Tensor &values, const Tensor &lse = {}) {
        if (!values.defined() || rows.count == 0) return;
        if (parts_.size() == TFAN_MERGED_PARTS) {
            const Part sum{{0, out_.size(1)},
                           earlier_.values.defined() ? earlier_.values
                                                     : empty_like_shape(out_, at::kFloat),
                           lse_.defined() ? empty_like_shape(lse_) : Tensor()};
            merge_into(sum.values, sum.lse);
            earlier_ = sum;
        }
        parts_.push_back({rows, values, lse});
    }

    void finish() {
        if (out_.defined()) merge_into(out_, lse_);
    }

  private:
    struct Part {
        tfan_range rows;
        Tensor values, lse;

        [[nodiscard]] tfan_attn_part params() const {
            return {view_of(values), static_cast<float *>(data_of(lse)), rows};
        }
    };

    Tensor out_, lse_;
    std::vector<Part> parts_;
    Part earlier_{};

    void merge_into(const Tensor &out, const Tensor &lse) {
        tfan_attn_merge_params p{.earlier = earlier_.params(),
                                 .out = view_of(out),
                                 .lse = static_cast<float *>(data_of(lse)),
                                 .batch = out.size(0),
                                 .seq = out.size(1),
                                 .heads = out.size(2),
                                 .dim = out.size(3),
                                 .dtype = dtype_of(out_),
                                 .out_dtype = dtype_of(out)};
        for (size_t i = 0; i < parts_.size(); i++) p.parts[i] = parts_[i].params();
        const Call call(out);
        raise_unless_ok(tfan_attn_merge(&p, &call.device));
        parts_.clear();
    }
};

} // namespace turbofan
