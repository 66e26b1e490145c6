// Attention as cuDNN graphs.
//
// cuDNN finds its fused kernels by matching a pattern, so the operations, their order of operands
// and their dtypes are not free: they are those that NVIDIA's own front end emits.
#include "cudnn.h"

namespace turbofan::attention::cudnn {
namespace {

class AttentionGraph {
  public:
    AttentionGraph(Graph &graph, const AttentionSpec &spec) : g_(graph), spec_(spec) {}

    void forward() {
        const Value scores = hide_future(real_scores(operand(Q), transposed_operand(K)));
        const Value most = g_.reduce(Reduction::MAX, g_.inner(per_row_), scores);
        const Value exps = apply(Pointwise::EXP, apply(Pointwise::SUB, scores, most));
        const Value sum = g_.reduce(Reduction::SUM, g_.inner(per_row_), exps);
        g_.pointwise(Pointwise::ADD, operand(LSE), most, apply(Pointwise::LOG, sum));
        const Value weights =
            g_.pointwise(Pointwise::DIV, g_.inner(per_pair_.as(dtype_)), exps, sum);
        g_.matmul(operand(OUT), weights, operand(V), lengths_q_, {}, lengths_k_);
    }

    void backward() {
        const Value q = operand(Q), kt = transposed_operand(K), dout = operand(DOUT);
        const Value products =
            g_.pointwise(Pointwise::MUL, g_.inner(Layout::dense(Dtype::FP32, dout.layout.sizes)),
                         dout, operand(OUT));
        const Value sums = g_.reduce(Reduction::SUM, g_.inner(per_row_), products);
        // The pattern has a place here for the share of weights that dropout keeps.
        const Value row_sums =
            g_.pointwise(Pointwise::MUL, operand(ROW_SUMS), sums, g_.constant(1.0F));

        const Value logs = hide_future(apply(Pointwise::SUB, real_scores(q, kt), operand(LSE)));
        const Value weights = apply(Pointwise::EXP, logs);
        sum_over_queries(DV, weights, dout);

        const Value dweights =
            g_.matmul(g_.inner(per_pair_), dout, transposed_operand(V), lengths_q_, lengths_k_, {});
        const Value dscores =
            apply(Pointwise::MUL, apply(Pointwise::SUB, dweights, row_sums), weights);
        const Value dproducts = apply(Pointwise::MUL, dscores, scale_);
        sum_over_queries(DK, dproducts, q);

        // Summing dq in fp32 selects the kernel whose scratch is linear in the sequence.
        const Value dq = g_.matmul(operand(DQ_SUMS), dproducts, g_.transpose(kt, Dtype::FP32),
                                   lengths_q_, {}, lengths_k_);
        g_.pointwise(Pointwise::IDENTITY, operand(DQ), dq);
    }

  private:
    Graph &g_;
    const AttentionSpec &spec_;
    const Dtype dtype_ = spec_.layouts[Q].dtype;
    const int64_t batch_ = spec_.layouts[Q].sizes[0], heads_ = spec_.layouts[Q].sizes[1];
    const int64_t seq_q_ = spec_.layouts[Q].sizes[2], seq_k_ = spec_.layouts[K].sizes[2];
    const Layout per_pair_ = Layout::dense(Dtype::FP32, {batch_, heads_, seq_q_, seq_k_});
    const Layout per_row_ = Layout::dense(Dtype::FP32, {batch_, heads_, seq_q_, 1});
    const Value scale_ = g_.constant(spec_.scale);
    const Value lengths_q_ = operand(LENGTHS_Q), lengths_k_ = operand(LENGTHS_K);

    Value operand(Slot slot) {
        return spec_.has(slot) ? g_.operand(slot, spec_.layouts[slot]) : Value();
    }

    Value transposed_operand(Slot slot) {
        return g_.operand(slot, spec_.layouts[slot].transposed());
    }

    Value apply(Pointwise mode, const Value &x, const Value &b = {}) {
        return g_.pointwise(mode, g_.inner(x.layout), x, b);
    }

    Value test(Pointwise mode, const Value &x, const Value &b) {
        return g_.pointwise(mode, g_.inner(per_pair_.as(Dtype::BOOL)), x, b);
    }

    Value hide_unless(const Value &visible, const Value &scores) {
        const Value hidden = g_.constant(-std::numeric_limits<float>::infinity());
        return g_.pointwise(Pointwise::SELECT, g_.inner(per_pair_), scores, hidden, visible);
    }

    // scale * q.k, and -inf for padding.
    Value real_scores(const Value &q, const Value &kt) {
        const Value products = g_.matmul(g_.inner(per_pair_), q, kt, lengths_q_, lengths_k_, {});
        Value scores = apply(Pointwise::MUL, products, scale_);
        if (!spec_.has(LENGTHS_Q)) return scores;
        const Value row = g_.index(scores, 2, Dtype::INT32),
                    column = g_.index(scores, 3, Dtype::INT32);
        const Value real_row = test(Pointwise::LT, row, lengths_q_);
        const Value real_column = test(Pointwise::LT, column, lengths_k_);
        return hide_unless(test(Pointwise::AND, real_row, real_column), scores);
    }

    Value hide_future(const Value &scores) {
        if (spec_.causal == Diagonal::NONE) return scores;
        Value row = g_.index(scores, 2, Dtype::FP32);
        const Value column = g_.index(scores, 3, Dtype::FP32);
        if (spec_.causal == Diagonal::BOTTOM_RIGHT) {
            const auto length = [&](const Value &given, int64_t room) {
                return given.descriptor ? given : g_.constant(static_cast<int32_t>(room));
            };
            row = apply(Pointwise::ADD, row, length(lengths_k_, seq_k_));
            row = apply(Pointwise::SUB, row, length(lengths_q_, seq_q_));
        }
        return hide_unless(test(Pointwise::GE, row, column), scores);
    }

    // result = pairs^T rows, summed over the query heads that share a key head.
    void sum_over_queries(Slot result, const Value &pairs, const Value &rows) {
        const Value target = operand(result);
        const bool grouped = target.layout.sizes[1] != heads_;
        const Value by_head =
            grouped
                ? g_.inner(Layout::dense(dtype_, {batch_, heads_, seq_k_, rows.layout.sizes[3]}))
                : target;
        g_.matmul(by_head, g_.transpose(pairs, dtype_), rows, lengths_k_, {}, lengths_q_);
        if (grouped) g_.reduce(Reduction::SUM, target, by_head);
    }
};

} // namespace

void describe(Graph &graph, const AttentionSpec &spec) {
    AttentionGraph attention(graph, spec);
    spec.has(DOUT) ? attention.backward() : attention.forward();
}

} // namespace turbofan::attention::cudnn
