// flash_attn_with_kvcache. A call that appends has an operator of its own, so that one which only
// reads the cache does not count as writing it.
#include <ATen/ops/full.h>

#include "attention/attention.h"
#include "common/mutation.h"

namespace turbofan::kvcache {
namespace {

using attention::Stack;

struct Arguments {
    Tensor k_cache, v_cache, q;
    OptionalTensor k, v, cos, sin, ends, slots, starts, table, slopes, sink;
    std::optional<double> scale;
    bool causal = false, interleaved = false;
    int64_t window_left = -1, window_right = -1, max_splits = 0;
    double softcap = 0;
};

constexpr attention::Field<Arguments> FIELDS[] = {
    // _kvcache_append writes these two.
    {"k_cache", &Arguments::k_cache},
    {"v_cache", &Arguments::v_cache},

    {"q", &Arguments::q},
    {"k", &Arguments::k},
    {"v", &Arguments::v},
    {"rotary_cos", &Arguments::cos},
    {"rotary_sin", &Arguments::sin},
    {"cache_seqlens", &Arguments::ends},
    {"cache_batch_idx", &Arguments::slots},
    {"cache_leftpad", &Arguments::starts},
    {"block_table", &Arguments::table},
    {"alibi_slopes", &Arguments::slopes},
    {"sink", &Arguments::sink},
    {"softmax_scale", &Arguments::scale},
    {"causal", &Arguments::causal},
    {"rotary_interleaved", &Arguments::interleaved},
    {"window_left", &Arguments::window_left},
    {"window_right", &Arguments::window_right},
    {"num_splits", &Arguments::max_splits},
    {"softcap", &Arguments::softcap},
};

// ---- Checks

attention::Arguments as_attention(const Arguments &x) {
    return {.q = x.q,
            .k = x.k_cache,
            .v = x.v_cache,
            .sink = x.sink,
            .slopes = x.slopes,
            .scale = x.scale,
            .window_left = x.window_left,
            .window_right = x.window_right,
            .softcap = x.softcap};
}

void check_together(const char *name, const OptionalTensor &a, const char *other_name,
                    const OptionalTensor &b) {
    TORCH_CHECK_VALUE(a.has_value() == b.has_value(), "only ", a ? name : other_name,
                      " is given; it needs ", a ? other_name : name);
}

void check_heads(const Arguments &x) {
    const Tensor &q = x.q, &keys = x.k_cache;
    check_floating("q", q, "q", q);
    check_together("k", x.k, "v", x.v);
    for (const auto &[name, t] : {std::pair{"q", &q},
                                  {"k_cache", &keys},
                                  {"v_cache", &x.v_cache},
                                  {"k", x.k ? &*x.k : &q},
                                  {"v", x.v ? &*x.v : &q}}) {
        check_same_dtype(name, *t, "q", q);
        check_dimensions(name, *t, 4, "batch or pages, sequence, heads and head dim");
    }
    const c10::SymInt pages = keys.sym_size(0), rows = keys.sym_size(1), heads = keys.sym_size(2);
    check_shape("k_cache", keys, {pages, rows, heads, q.sym_size(3)}, "with q's head dim");
    check_shape("v_cache", x.v_cache, {pages, rows, heads, x.v_cache.sym_size(3)},
                "with k_cache's first three sizes");
    if (!x.k || !x.v) return;
    check_shape("k", *x.k, {q.sym_size(0), x.k->sym_size(1), heads, q.sym_size(3)},
                "with q's batch size and k_cache's heads");
    check_shape("v", *x.v, {q.sym_size(0), x.k->sym_size(1), heads, x.v_cache.sym_size(3)},
                "with k's batch size and length, and v_cache's heads");
}

void check_rotation(const Arguments &x) {
    check_together("rotary_cos", x.cos, "rotary_sin", x.sin);
    if (!x.cos || !x.sin) return;
    TORCH_CHECK_VALUE(x.k, "rotary_cos is given; it needs k and v, which it turns with q");
    check_floating("rotary_cos", *x.cos, "q", x.q);
    check_dimensions("rotary_cos", *x.cos, 2, "positions and pairs");
    check_same_dtype("rotary_sin", *x.sin, "rotary_cos", *x.cos);
    check_shape("rotary_sin", *x.sin, x.cos->sym_sizes(), "like rotary_cos");
}

void check_arguments(const Arguments &x) {
    check_heads(x);
    attention::check_options(as_attention(x));
    check_rotation(x);
    for (const auto &[name, t] : {std::pair{"cache_seqlens", &x.ends},
                                  {"cache_batch_idx", &x.slots},
                                  {"cache_leftpad", &x.starts}})
        if (t->has_value()) {
            check_dtype(name, **t, at::kInt, "q", x.q);
            check_shape(name, **t, {x.q.sym_size(0)}, "with an entry for each sequence");
        }
    if (!x.table) return;
    check_dtype("block_table", *x.table, at::kInt, "q", x.q);
    check_dimensions("block_table", *x.table, 2, "sequences and their pages");
}

// ---- Real tensors

// Makes params, and keeps alive the copies that they point to.
class Step {
  public:
    Call call;
    tfan_kvcache_params p{};
    Tensor k_cache, v_cache;

    explicit Step(const Arguments &x) : call(x.q) {
        k_cache = addressable(x.k_cache), v_cache = addressable(x.v_cache);
        const Tensor none, &cos = x.cos ? *x.cos : none;
        p = {.q = view_of(x.q),
             .k_cache = attention::view_of(k_cache),
             .v_cache = attention::view_of(v_cache),
             .batch = x.q.size(0),
             .seq_q = x.q.size(1),
             .seq_new = x.k ? x.k->size(1) : 0,
             .heads = x.q.size(2),
             .kv_heads = k_cache.size(2),
             .dim = x.q.size(3),
             .dim_v = v_cache.size(3),
             .dtype = dtype_of(x.q),
             .layout = layout_of(x, x.q.device()),
             .scale = attention::scale_of(x.scale, x.q),
             .softcap = static_cast<float>(x.softcap),
             .causal = x.causal,
             .reach_left = attention::reach_of(x.window_left),
             .reach_right = attention::reach_of(x.window_right),
             .slopes = dense<float>(x.slopes, x.q.device()),
             .slopes_batch_stride = x.slopes && x.slopes->dim() == 2 ? x.q.size(2) : 0,
             .sink = dense<float>(x.sink, x.q.device()),
             .max_splits = x.max_splits};
        if (x.cos && x.sin)
            p.rotation = {kept(cos.contiguous()),
                          kept(x.sin->contiguous()),
                          cos.size(0),
                          cos.size(1),
                          dtype_of(cos),
                          x.interleaved};
        if (!is_debugging()) return;
        tfan_kvcache_params on_host = p;
        on_host.layout = layout_of(x, at::kCPU);
        raise_unless_ok(tfan_kvcache_check_layout(&on_host));
    }

    tfan_attn_tensor view_of(const Tensor &t) {
        return attention::view_of(copies_.emplace_back(addressable(t)));
    }

  private:
    c10::SmallVector<Tensor, 12> copies_;

    const void *kept(Tensor t) { return data_of(copies_.emplace_back(std::move(t))); }

    [[nodiscard]] Tensor addressable(const Tensor &t) const {
        const tfan_attn_tensor view = attention::view_of(t);
        const bool suits =
            (t.stride(3) == 1 || t.size(3) == 1) && tfan_attn_layout_ok(&view, &call.device);
        return suits ? t : t.clone(at::MemoryFormat::Contiguous);
    }

    template <typename Element> const Element *dense(const OptionalTensor &t, at::Device device) {
        if (!t) return nullptr;
        constexpr at::ScalarType type = c10::CppTypeToScalarType<Element>::value;
        const bool suits = t->device() == device && t->scalar_type() == type;
        return static_cast<const Element *>(kept((suits ? *t : t->to(device, type)).contiguous()));
    }

    tfan_kvcache_layout layout_of(const Arguments &x, at::Device device) {
        return {.pages = x.k_cache.size(0),
                .page_rows = x.k_cache.size(1),
                .ends = dense<int32_t>(x.ends, device),
                .starts = dense<int32_t>(x.starts, device),
                .slots = dense<int32_t>(x.slots, device),
                .table = dense<int32_t>(x.table, device),
                .table_rows = x.table ? x.table->size(0) : 0,
                .table_width = x.table ? x.table->size(1) : 0,
                .is_paged = x.table.has_value()};
    }
};

// An input may be a view of the cache, which is written while it is read.
Tensor apart_from_caches(const Tensor &t, const Arguments &x) {
    Tensor apart = safe_target(t, t, {&x.k_cache, &x.v_cache});
    deliver(apart, t);
    return apart;
}

void run_step(Arguments x, const Tensor &out, const Tensor &lse) {
    if (x.k) {
        claim_for_writing("k_cache", x.k_cache);
        claim_for_writing("v_cache", x.v_cache);
        check_distinct("k_cache", x.k_cache, "v_cache", x.v_cache);
        x.q = apart_from_caches(x.q, x);
    }
    Step step(x);
    if (x.k && x.v) {
        step.p.k = step.view_of(apart_from_caches(*x.k, x));
        step.p.v = step.view_of(apart_from_caches(*x.v, x));
    }
    step.p.out = attention::view_of(out);
    step.p.lse = static_cast<float *>(data_of(lse));
    size_t bytes = 0;
    raise_unless_ok(tfan_kvcache_attend_workspace(&step.p, &step.call.device, &bytes));
    raise_unless_ok(tfan_kvcache_attend(&step.p, &step.call.device, step.call.workspace(bytes)));
    if (!x.k) return;
    deliver(x.k_cache, step.k_cache);
    deliver(x.v_cache, step.v_cache);
}

template <bool IS_REAL, bool MAY_WRITE> void attend(Stack &stack) {
    const auto x = attention::pop_fields<Arguments>(stack, FIELDS);
    check_arguments(x);
    TORCH_CHECK_VALUE(MAY_WRITE || !x.k, "k is given; this operator only reads the caches");
    const auto [out, lse, no_probs, no_remainder] = attention::empty_results(as_attention(x));
    if (IS_REAL) run_step(x, out, lse);
    torch::jit::push(stack, out, lse);
}

// ---- The public operator

Tensor same_for_all(const Arguments &x, const c10::SymInt &length) {
    TORCH_CHECK_VALUE(!x.ends, "cache_seqlens is given twice, as a tensor and as cache_length");
    check_arguments(x);
    const c10::SymInt room =
        x.k_cache.sym_size(1) * (x.table ? x.table->sym_size(1) : 1) - (x.k ? x.k->sym_size(1) : 0);
    TORCH_CHECK_VALUE(holds(length.sym_ge(0)) && holds(length.sym_le(room)), "cache_seqlens is ",
                      length, "; it must be from 0 to ", room,
                      ", after which the new keys fill the cache");
    return at::full_symint({x.q.sym_size(0)}, length, x.q.options().dtype(at::kInt));
}

variable_list flash_attn_with_kvcache(
    const Tensor &q, const Tensor &k_cache, const Tensor &v_cache, const OptionalTensor &k,
    const OptionalTensor &v, const OptionalTensor &cos, const OptionalTensor &sin,
    const OptionalTensor &ends, const OptionalTensor &slots, const OptionalTensor &starts,
    const OptionalTensor &table, std::optional<double> scale, bool causal, at::IntArrayRef window,
    double softcap, bool interleaved, const OptionalTensor &slopes, int64_t max_splits,
    bool wants_lse, const OptionalTensor &sink, std::optional<c10::SymInt> length) {
    static const c10::OperatorHandle appending = attention::handle_of("turbofan::_kvcache_append");
    static const c10::OperatorHandle attending = attention::handle_of("turbofan::_kvcache_attend");
    TORCH_CHECK_VALUE(window.size() == 2, "window_size is ", window, "; it must be (left, right)");
    for (const auto &[name, t] : {std::pair{"q", &q}, {"k_cache", &k_cache}, {"v_cache", &v_cache}})
        check_on_device(name, *t, "q", q);
    Arguments x{k_cache, v_cache,     q,         k,         v,          cos,    sin,
                ends,    slots,       starts,    table,     slopes,     sink,   scale,
                causal,  interleaved, window[0], window[1], max_splits, softcap};
    TORCH_CHECK(!any_needs_gradient(q, k_cache, v_cache, k, v, cos, sin, slopes, sink),
                "an argument of flash_attn_with_kvcache requires a gradient, and it has no "
                "backward. Use torch.no_grad(), or flash_attn_func");
    if (length) x.ends = same_for_all(x, *length);

    Stack stack;
    attention::push_fields(stack, FIELDS, x);
    variable_list results = attention::results_of(k || v ? appending : attending, stack);
    results.resize(wants_lse ? 2 : 1);
    return results;
}

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    attention::define_private(library, "_kvcache_append",
                              "Tensor(a!) k_cache, Tensor(b!) v_cache, " +
                                  attention::schema_of(std::span(FIELDS).subspan<2>()),
                              "Tensor out, Tensor lse", attend<true, true>, attend<false, true>);
    guard_mutation(library, "_kvcache_append");
    attention::define_private(library, "_kvcache_attend", attention::schema_of(FIELDS),
                              "Tensor out, Tensor lse", attend<true, false>, attend<false, false>);
    refuse_double_backward(library, "_kvcache_attend");

    define(library,
           "flash_attn_with_kvcache(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, "
           "Tensor? k=None, Tensor? v=None, Tensor? rotary_cos=None, Tensor? rotary_sin=None, "
           "Tensor? cache_seqlens=None, Tensor? cache_batch_idx=None, Tensor? cache_leftpad=None, "
           "Tensor? block_table=None, float? softmax_scale=None, bool causal=False, "
           "int[] window_size=[-1, -1], float softcap=0.0, bool rotary_interleaved=True, "
           "Tensor? alibi_slopes=None, int num_splits=0, bool return_softmax_lse=False, *, "
           "Tensor? sink=None, SymInt? cache_length=None) -> Tensor[]");
    library.impl("flash_attn_with_kvcache", TORCH_FN(flash_attn_with_kvcache));
}

} // namespace
} // namespace turbofan::kvcache
