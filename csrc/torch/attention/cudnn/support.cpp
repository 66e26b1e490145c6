// Which sizes, dtypes and GPUs cuDNN takes, and which of those calls "auto" gives it. Both depend
// only on the GPU, cuDNN's version and the call.
#include "cudnn.h"

namespace turbofan::attention::cudnn {
namespace {

// The limit of a grid's second and third dimension.
constexpr int64_t MOST_ENTRIES_OR_HEADS = 65535;

// Padded ones, in both passes.
bool takes_head_dims(const Gpu &gpu, int64_t version, int64_t dim, int64_t dim_v) {
    const bool is_mla = dim == 192 && dim_v == 128;
    if (dim <= 128 && dim_v <= 128) return true;
    if (gpu.generation() == 10) return is_mla && version >= 91100;
    if (gpu.generation() != 9 || std::max(dim, dim_v) > 256) return false;
    if (is_mla || dim == dim_v || version < 91100) return true;
    // Transformer Engine excludes the backward of other unequal dims from 128 on, and
    // cudnn-frontend that of those next to MLA's before 9.13.
    return std::min(dim, dim_v) < 128 &&
           (version >= 91300 || dim > 192 || dim_v <= 64 || dim <= 128);
}

// torch disables these releases' kernel for a single query, whose results are wrong.
bool takes_one_query(const Gpu &gpu, int64_t version) {
    return (gpu.generation() != 10 && gpu.generation() != 11) || version < 91900 ||
           version == 92401 || version > 92500;
}

// A plan takes up to a second to compile and serves one shape. More keys than queries are a cache,
// which grows, and lengths that are not whole tiles are mostly a batch's longest, which changes.
bool has_steady_shape(const Problem &problem) {
    const int64_t seq_q = problem.q.size(1), seq_k = problem.k.size(1);
    return seq_q % 128 == 0 && seq_k % 128 == 0 && 0 < seq_k && seq_k <= seq_q;
}

} // namespace

std::string limit_broken(const Gpu &gpu, int64_t version, const Problem &problem) {
    if (problem.scale() == 0)
        return c10::str("does not support a softmax_scale of ", problem.scale());

    const Tensor &q = problem.q;
    if (q.scalar_type() != at::kBFloat16 && q.scalar_type() != at::kHalf)
        return c10::str("takes bfloat16 or float16, but q is ", dtype_name(q.scalar_type()));
    if (gpu.vendor != Vendor::NVIDIA)
        return c10::str("needs an NVIDIA GPU, but q is on ",
                        gpu.vendor == Vendor::AMD ? "one of AMD's" : q.device().str());
    if (gpu.capability < 80 || gpu.capability > 121)
        return c10::str("runs on sm_80 to sm_121, but ", q.device(), " is sm_", gpu.capability);
    // Transformer Engine and cudnn-frontend exclude 9.10.0 and 9.10.1 for their bugs.
    if (version < 91002) return "needs a build of torch that comes with cuDNN 9.10.2 or later";
    if (gpu.capability == 107 && version < 92500) return "needs cuDNN 9.25 or later on sm_107";

    if (std::max(q.size(0), q.size(2)) > MOST_ENTRIES_OR_HEADS)
        return c10::str("takes up to ", MOST_ENTRIES_OR_HEADS,
                        " batch entries and as many heads, but q has ", q.size(0), " and ",
                        q.size(2));
    const tfan_device any_gpu{.kind = TFAN_GPU};
    const int64_t dim = q.size(3), dim_v = problem.v.size(3);
    if (!takes_head_dims(gpu, version, tfan_attn_padded_dim(dim, &any_gpu),
                         tfan_attn_padded_dim(dim_v, &any_gpu)))
        return c10::str("does not take head dims of ", dim, " and ", dim_v, " on sm_",
                        gpu.capability, " in cuDNN ", version, "; it takes any up to 128");
    if (q.size(1) == 1 && !takes_one_query(gpu, version))
        return c10::str("gives wrong results for a single query on sm_", gpu.capability,
                        " in cuDNN ", version, "; use 9.25.1 or later, or another backend");
    return {};
}

// After sm_90 our own kernels are only the portable ones. torch prefers no release before 9.15.1.
bool is_preferred(const Gpu &gpu, int64_t version, const Problem &problem) {
    return gpu.generation() >= 10 && version > 91500 && has_steady_shape(problem) &&
           limit_broken(gpu, version, problem).empty();
}

} // namespace turbofan::attention::cudnn
