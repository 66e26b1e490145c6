// Runs the ring that tfan_usp_plan lays out. Queries stay where they are. Keys come straight from
// the rank that holds them, a step ahead of their use, and their gradients go straight back during
// the next step.
#include <span>

#include "attention/backend.h"
#include "usp.h"

namespace turbofan::usp {
namespace {

using attention::Part;

// Collects what the blocks give for one result, in its own dtype, and merges it in fp32. Parts wait
// until there are four, which moves a third of the bytes that adding each to an fp32 sum would, and
// needs no such sum in a small ring.
class Merger {
  public:
    // As in a Part. Without `out` nothing is merged.
    explicit Merger(Tensor out, Tensor lse = {}, Tensor remainder = {})
        : out_(std::move(out)), lse_(std::move(lse)), remainder_(std::move(remainder)) {}

    // Room for a part with these rows, outermost, as they travel.
    [[nodiscard]] Tensor room(tfan_range rows) const {
        if (!out_.defined()) return {};
        return at::empty({rows.count, out_.size(0), out_.size(2), out_.size(3)}, out_.options())
            .transpose(0, 1);
    }

    // Whatever fills the part has been launched.
    void add(tfan_range rows, const Tensor &values, const Tensor &lse = {},
             const Tensor &remainder = {}) {
        if (!values.defined() || rows.count == 0) return;
        if (parts_.size() == TFAN_MERGED_PARTS) {
            const Part sum{{0, out_.size(1)},
                           earlier_.values.defined() ? earlier_.values
                                                     : empty_like_shape(out_, at::kFloat),
                           lse_.defined() ? empty_like_shape(lse_) : Tensor(),
                           remainder_.defined() ? empty_like_shape(remainder_) : Tensor()};
            attention::merge(parts_, earlier_, sum);
            parts_.clear();
            earlier_ = sum;
        }
        parts_.push_back({rows, values, lse, remainder});
    }

    void finish() {
        if (out_.defined())
            attention::merge(parts_, earlier_, {{0, out_.size(1)}, out_, lse_, remainder_});
    }

  private:
    Tensor out_, lse_, remainder_;
    std::vector<Part> parts_;
    Part earlier_{};
};

Tensor rows_of(const Tensor &t, tfan_range rows) { return t.narrow(1, rows.first, rows.count); }

// Keys and values, or their gradients. Either may be absent.
using KeyPair = std::array<Tensor, 2>;

// One pass over the held rows in `held`.
class Ring {
  public:
    Ring(ProcessGroup group, const Plan &plan, const Backend &backend, const Problem &held)
        : group_(std::move(group)), plan_(plan), backend_(backend), held_(held),
          steps_(plan.steps()) {}

    void forward() {
        Merger merger(held_.out, held_.lse, held_.remainder);
        for_each_step([&](const tfan_usp_step &step, const KeyPair &keys) {
            for (const tfan_usp_block &block : blocks_of(step)) {
                const Tensor out = merger.room(block.queries);
                const auto like = [&](const Tensor &whole) {
                    return whole.defined() ? empty_like_shape(whole.narrow(2, 0, out.size(1)))
                                           : whole;
                };
                const Tensor lse = like(held_.lse), remainder = like(held_.remainder);
                with_problem(
                    step, block, keys, {block.queries, out, lse, remainder},
                    [&](const Problem &problem) { attention::run_forward(backend_, problem); });
                merger.add(block.queries, out, lse, remainder);
            }
        });
        merger.finish();
    }

    void backward(const Gradients &g) {
        Merger dq(g.dq);
        std::array own{Merger(g.dk), Merger(g.dv)};
        std::array<Transfer, 2> returning;
        tfan_range returning_rows{};
        const auto take_returned = [&] {
            for (int i = 0; i < 2; i++) own[i].add(returning_rows, arrived(returning[i]));
        };
        for_each_step([&](const tfan_usp_step &step, const KeyPair &keys) {
            std::vector<KeyPair> parts;
            for (const tfan_usp_block &block : blocks_of(step)) {
                parts.push_back({own[0].room(block.keys), own[1].room(block.keys)});
                block_backward(step, block, keys, g, dq, parts.back());
                for (int i = 0; i < 2 && is_own(step); i++) own[i].add(block.keys, parts.back()[i]);
            }
            take_returned();
            returning_rows = step.sent;
            for (int i = 0; i < 2 && step.exchanges; i++)
                if ((i == 0 ? g.dk : g.dv).defined())
                    returning[i] = send(summed(step, parts, i, own[i]), step.source,
                                        step.sent.count, step.target);
        });
        dq.finish();
        take_returned();
        for (Merger &merger : own) merger.finish();
    }

  private:
    ProcessGroup group_;
    const Plan &plan_;
    const Backend &backend_;
    const Problem &held_;
    std::vector<tfan_usp_step> steps_;

    static std::span<const tfan_usp_block> blocks_of(const tfan_usp_step &step) {
        return {step.blocks, static_cast<size_t>(step.block_count)};
    }

    [[nodiscard]] bool is_own(const tfan_usp_step &step) const { return &step == steps_.data(); }

    // Sends `rows`, which lie outermost in memory, and takes `count` of the same shape.
    [[nodiscard]] Transfer send(const Tensor &rows, int to, int64_t count, int from) const {
        const Tensor received =
            at::empty({count, rows.size(0), rows.size(2), rows.size(3)}, rows.options());
        std::vector<int64_t> received_counts(steps_.size()), sent_counts(steps_.size());
        received_counts[from] = received.numel();
        sent_counts[to] = rows.numel();
        return {group_, received, rows.transpose(0, 1), received_counts, sent_counts};
    }

    static Tensor arrived(Transfer &transfer) {
        const Tensor rows = transfer.finish();
        return rows.defined() ? rows.transpose(0, 1) : rows;
    }

    // Calls `work` with each step and the keys that it received, while the next step's travel.
    template <typename Work> void for_each_step(const Work &work) {
        const auto rows_first = [](const Tensor &t) {
            return t.transpose(0, 1).contiguous().transpose(0, 1);
        };
        const KeyPair own{rows_first(held_.k), rows_first(held_.v)};
        std::array<Transfer, 2> coming;
        for (size_t number = 0; number < steps_.size(); number++) {
            const KeyPair keys =
                number == 0 ? own : KeyPair{arrived(coming[0]), arrived(coming[1])};
            if (number + 1 < steps_.size() && steps_[number + 1].exchanges) {
                const tfan_usp_step &next = steps_[number + 1];
                for (int i = 0; i < 2; i++)
                    coming[i] = send(rows_of(own[i], next.sent), next.target, next.received.count,
                                     next.source);
            }
            work(steps_[number], keys);
        }
    }

    // The block's keys among those that the step received.
    static tfan_range among_received(const tfan_usp_step &step, const tfan_usp_block &block) {
        return {block.keys.first - step.received.first, block.keys.count};
    }

    template <typename Run>
    void with_problem(const tfan_usp_step &step, const tfan_usp_block &block, const KeyPair &keys,
                      const Part &results, const Run &run) const {
        Arguments x = held_.given;
        if (!block.has_sink) x.sink.reset();
        if (!block.is_banded) x.causal = false, x.window_left = x.window_right = -1;
        const OptionalTensor shifts = plan_.describe(block, x);
        const tfan_range rows = among_received(step, block);
        run(Problem{x, rows_of(held_.q, block.queries), rows_of(keys[0], rows),
                    rows_of(keys[1], rows), results.values, results.lse, /*probs=*/{},
                    /*is_block=*/true, shifts, results.remainder});
    }

    void block_backward(const tfan_usp_step &step, const tfan_usp_block &block, const KeyPair &keys,
                        const Gradients &g, Merger &dq, const KeyPair &key_gradients) const {
        const auto statistics = [&](const Tensor &t) {
            return t.defined() ? t.narrow(2, block.queries.first, block.queries.count).contiguous()
                               : t;
        };
        const Gradients part{
            .dout = rows_of(g.dout, block.queries),
            .dlse = statistics(g.dlse),
            .dq = dq.room(block.queries),
            .dk = key_gradients[0],
            .dv = key_gradients[1],
            .dsink = g.dsink.defined() && block.has_sink ? empty_like_shape(g.dsink) : Tensor()};
        with_problem(
            step, block, keys,
            {block.queries, rows_of(held_.out, block.queries), statistics(held_.lse),
             statistics(held_.remainder)},
            [&](const Problem &problem) { attention::run_backward(backend_, problem, part); });
        dq.add(block.queries, part.dq);
        if (part.dsink.defined()) g.dsink.add_(part.dsink);
    }

    // The step's dk or dv, for all the keys that it received.
    static Tensor summed(const tfan_usp_step &step, const std::vector<KeyPair> &parts, int index,
                         const Merger &like) {
        if (parts.size() == 1 && step.blocks[0].keys.count == step.received.count)
            return parts[0][index];
        Tensor sum = like.room(step.received);
        Merger merger(sum);
        for (size_t i = 0; i < parts.size(); i++)
            merger.add(among_received(step, step.blocks[i]), parts[i][index]);
        merger.finish();
        return sum;
    }
};

} // namespace

void ring_forward(const ProcessGroup &ring, const Plan &plan, const Backend &backend,
                  const Problem &held) {
    Ring(ring, plan, backend, held).forward();
}

void ring_backward(const ProcessGroup &ring, const Plan &plan, const Backend &backend,
                   const Problem &held, const Gradients &g) {
    Ring(ring, plan, backend, held).backward(g);
}

} // namespace turbofan::usp
