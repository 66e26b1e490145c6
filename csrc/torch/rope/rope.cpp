// Checks RoPE's arguments, and passes their tensors to the C API.
#include "rope.h"

#include "common/rows.h"

namespace turbofan::rope {
namespace {

// Packed heads are a batch of 1.
struct TokenDims {
    std::optional<int64_t> batch;
    int64_t length = 0;

    TokenDims(const Tensor &heads, const Options &options) {
        if (heads.dim() == 3) return;
        batch = options.sequence_first != 0 ? 1 : 0;
        length = 1 - *batch;
    }
};

// ---- Checks

bool broadcasts(const c10::SymInt &size, const c10::SymInt &batch) {
    return holds(size.sym_eq(batch) | size.sym_eq(1));
}

void check_indices(const char *name, const Tensor &t, const char *heads_name, const Tensor &heads) {
    check_on_device(name, t, heads_name, heads);
    TORCH_CHECK_TYPE(t.scalar_type() == at::kInt || t.scalar_type() == at::kLong, name, " is ",
                     dtype_name(t.scalar_type()), "; it must be int32 or int64");
}

void check_table(const char *name, const Tensor &heads, const Rotation &r) {
    const char *table = r.sin.defined() ? "cos" : "angles";
    check_floating(table, r.cos, name, heads);
    TORCH_CHECK_TYPE(
        r.cos.scalar_type() == at::kFloat || r.cos.scalar_type() == heads.scalar_type(), table,
        " is ", dtype_name(r.cos.scalar_type()), "; it must be float32 or have ", name,
        "'s dtype, ", dtype_name(heads.scalar_type()));
    TORCH_CHECK_VALUE(r.cos.dim() == 2 || (r.cos.dim() == 3 && !r.positions.defined()), table,
                      " has shape ", r.cos.sym_sizes(),
                      "; it must be [rows, r / 2] or, without positions, [b, s, r / 2]");
    if (r.sin.defined()) {
        check_same_dtype("sin", r.sin, "cos", r.cos);
        check_shape("sin", r.sin, r.cos.sym_sizes(), "like cos");
    }
    const c10::SymInt features = r.cos.sym_size(-1) * (r.sin.defined() ? 2 : 1);
    TORCH_CHECK_VALUE(holds((features + r.options.first).sym_le(heads.sym_size(-1))), table,
                      " has shape ", r.cos.sym_sizes(), ", which turns ", features, " features; ",
                      name, "'s heads have only ", heads.sym_size(-1) - r.options.first);
}

// Every token has to find a row.
void check_rows(const char *name, const Tensor &heads, const Rotation &r) {
    const TokenDims dims(heads, r.options);
    const c10::SymInt batch = dims.batch ? heads.sym_size(*dims.batch) : 1;
    const c10::SymInt length = heads.sym_size(dims.length);
    if (r.positions.defined()) {
        check_indices("positions", r.positions, name, heads);
        TORCH_CHECK_VALUE(r.positions.dim() == heads.dim() - 2 &&
                              holds(r.positions.sym_size(-1).sym_eq(length)) &&
                              (!dims.batch || broadcasts(r.positions.sym_size(0), batch)),
                          "positions has shape ", r.positions.sym_sizes(), "; it must have ",
                          heads.sym_sizes().slice(0, heads.dim() - 2), ", like ", name,
                          "'s tokens");
    }
    if (r.offsets.defined()) {
        check_indices("cu_seqlens", r.offsets, name, heads);
        check_dimensions("cu_seqlens", r.offsets, 1, "[sequences + 1]");
        TORCH_CHECK_VALUE(holds(r.offsets.sym_size(0).sym_gt(1) | length.sym_eq(0)),
                          "cu_seqlens has no sequence; it must have one for ", name, "'s tokens");
    }
    const bool picked = r.positions.defined() || r.offsets.defined();
    TORCH_CHECK_VALUE((picked || holds(r.cos.sym_size(-2).sym_eq(length))) &&
                          (r.cos.dim() == 2 || broadcasts(r.cos.sym_size(0), batch)),
                      r.sin.defined() ? "cos" : "angles", " has shape ", r.cos.sym_sizes(),
                      "; it must have a row for each of ", name, "'s ", batch, " x ", length,
                      " tokens, or for each position");
}

// ---- Tensors to params. Dimensions of 1 get a stride of 0, which broadcasts and is aligned.

int64_t stride_of(const Tensor &t, int64_t dim) { return t.size(dim) > 1 ? t.stride(dim) : 0; }

tfan_rope_table table_of(const Tensor &t) {
    return {data_of(t), {t.dim() == 3 ? stride_of(t, 0) : 0, t.stride(-2), t.stride(-1)}};
}

tfan_rope_indices indices_of(const Tensor &t) {
    if (!t.defined()) return {};
    return {data_of(t),
            t.scalar_type() == at::kLong,
            {t.dim() == 2 ? stride_of(t, 0) : 0, t.stride(-1)}};
}

tfan_rotation rotation_of(const Rotation &r) {
    if (!r.cos.defined()) return {};
    const bool angles = !r.sin.defined();
    return {.first = r.options.first,
            .features = r.cos.size(-1) * (angles ? 1 : 2),
            .pairs = static_cast<tfan_rope_pairs>(r.options.pairs),
            .dtype = dtype_of(r.cos),
            .rows = r.cos.size(-2),
            .cos = angles ? tfan_rope_table{} : table_of(r.cos),
            .sin = angles ? tfan_rope_table{} : table_of(r.sin),
            .angles = angles ? table_of(r.cos) : tfan_rope_table{},
            .scale = static_cast<float>(r.scale),
            .positions = indices_of(r.positions),
            .packing = {.offsets = indices_of(r.offsets),
                        .sequences = r.offsets.defined() ? r.offsets.size(0) - 1 : 0,
                        .rank = static_cast<int>(r.options.cp_rank),
                        .ranks = static_cast<int>(r.options.cp_size),
                        .start = static_cast<tfan_rope_start>(r.options.start)}};
}

// Replaces `t` by a copy if its last dimension is not dense. Each of its heads is a group.
tfan_heads heads_of(Tensor &t, const Options &options) {
    if (!t.defined()) return {};
    if (stride_of(t, -1) != 1 && t.size(-1) > 1) t = t.contiguous();
    const TokenDims dims(t, options);
    return {data_of(t),
            {dims.batch ? stride_of(t, *dims.batch) : 0, stride_of(t, dims.length),
             stride_of(t, -2), 0}};
}

// Splits the part's heads into groups, and finds them in a fused projection.
void regroup(tfan_rope_part &part, int number, const tfan_rope_params &p, int64_t group_queries) {
    part.group_heads = number == TFAN_ROPE_Q ? group_queries : 1;
    part.groups /= part.group_heads;
    for (tfan_heads *own : {&part.y, &part.dy}) {
        own->stride[3] = own->stride[2];
        own->stride[2] *= part.group_heads;
    }
    const int64_t before = number == TFAN_ROPE_Q ? 0 : (group_queries + number - 1) * p.dim;
    for (tfan_heads *fused : {&part.x, &part.dx}) {
        if (fused->data == nullptr) continue;
        fused->data = static_cast<char *>(fused->data) + before * (p.dtype == TFAN_F32 ? 4 : 2);
        fused->stride[3] = p.dim;
    }
}

} // namespace

Options Options::unpack(at::IntArrayRef packed) {
    Packed values{};
    TORCH_CHECK_VALUE(packed.size() == values.size(), "options has ", packed.size(),
                      " entries; it must have ", values.size());
    std::copy(packed.begin(), packed.end(), values.begin());
    const auto options = std::bit_cast<Options>(values);
    TORCH_CHECK_VALUE(*std::min_element(values.begin(), values.end()) >= 0, "options is ", packed,
                      "; none may be negative");
    return options;
}

void check_heads(const char *name, const Tensor &heads, const char *weight_name,
                 const Tensor &weight, const Rotation &rotation) {
    check_floating(name, heads, name, heads);
    TORCH_CHECK_VALUE(heads.dim() == 3 || heads.dim() == 4, name, " has shape ", heads.sym_sizes(),
                      "; it must be [b, s, h, d], or packed [total, h, d]");
    if (rotation.eps) raise_unless_ok(tfan_check_eps("eps", *rotation.eps));
    if (weight.defined()) {
        check_floating(weight_name, weight, name, heads);
        check_shape(weight_name, weight, {heads.sym_size(-1)}, "the head dim");
    }
    if (!rotation.cos.defined()) return;
    check_table(name, heads, rotation);
    check_rows(name, heads, rotation);
}

void check_like_heads(const char *name, const Tensor &heads, const char *like,
                      const Tensor &other) {
    check_same_dtype(name, heads, like, other);
    c10::SymDimVector shape(other.sym_sizes().begin(), other.sym_sizes().end());
    if (heads.dim() == other.dim()) shape[shape.size() - 2] = heads.sym_size(-2);
    check_shape(name, heads, shape, "like the queries but for the number of heads");
}

void run(Parts &parts, const Rotation &rotation, bool backward, tfan_accumulation accumulation) {
    const Options &options = rotation.options;
    tfan_rope_params p{.rotation = rotation_of(rotation),
                       .normed = rotation.eps.has_value(),
                       .zero_centered = options.zero_centered != 0,
                       .eps = static_cast<float>(rotation.eps.value_or(0)),
                       .accumulation = accumulation};
    const Tensor *any = nullptr;
    for (int number = 0; number < TFAN_ROPE_PARTS; number++) {
        Part &part = parts[number];
        const Tensor &own = backward ? part.dy : part.y;
        if (!own.defined()) continue;
        any = &own;
        const TokenDims dims(own, options);
        p.batch = dims.batch ? own.size(*dims.batch) : 1, p.length = own.size(dims.length);
        p.dim = own.size(-1), p.dtype = dtype_of(own);
        if (part.weight.defined()) part.weight = part.weight.contiguous();
        p.parts[number] = {.groups = own.size(-2),
                           .group_heads = 1,
                           .x = heads_of(part.x, options),
                           .y = heads_of(part.y, options),
                           .dy = heads_of(part.dy, options),
                           .dx = heads_of(part.dx, options),
                           .weight = vector_of(part.weight),
                           .dweight = vector_of(part.dweight)};
        if (options.group_queries > 0) regroup(p.parts[number], number, p, options.group_queries);
    }
    if (any == nullptr) return;
    Call call(*any);
    if (!backward) return raise_unless_ok(tfan_rope_fwd(&p, &call.device));
    size_t bytes = 0;
    if (p.normed) raise_unless_ok(tfan_rope_bwd_workspace(&p, &call.device, &bytes));
    raise_unless_ok(tfan_rope_bwd(&p, &call.device, call.workspace(bytes)));
}

} // namespace turbofan::rope
