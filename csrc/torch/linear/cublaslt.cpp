// cuBLASLt is column-major, so it computes result^T = b a^T: its A is our b, and its B our a.
#include "cublaslt.h"

#include "common/capability.h"

#define FROM_TORCH __attribute__((weak, visibility("default")))
struct cublasLtContext;
namespace at::cuda {
FROM_TORCH cublasLtContext *getCurrentCUDABlasLtHandle();
} // namespace at::cuda

extern "C" {
FROM_TORCH const char *cublasLtGetStatusString(int status);
FROM_TORCH int cublasLtMatmulDescCreate(void **operation, int compute_type, int scale_type);
FROM_TORCH int cublasLtMatmulDescDestroy(void *operation);
FROM_TORCH int cublasLtMatmulDescSetAttribute(void *operation, int name, const void *value,
                                              size_t bytes);
FROM_TORCH int cublasLtMatrixLayoutCreate(void **layout, int type, uint64_t rows, uint64_t cols,
                                          int64_t stride);
FROM_TORCH int cublasLtMatrixLayoutDestroy(void *layout);
FROM_TORCH int cublasLtMatmulPreferenceCreate(void **preference);
FROM_TORCH int cublasLtMatmulPreferenceDestroy(void *preference);
FROM_TORCH int cublasLtMatmulPreferenceSetAttribute(void *preference, int name, const void *value,
                                                    size_t bytes);
FROM_TORCH int cublasLtMatmulAlgoGetHeuristic(cublasLtContext *handle, void *operation, void *a,
                                              void *b, void *c, void *d, void *preference, int room,
                                              void *results, int *count);
FROM_TORCH int cublasLtMatmul(cublasLtContext *handle, void *operation, const void *alpha,
                              const void *a, void *a_layout, const void *b, void *b_layout,
                              const void *beta, const void *c, void *c_layout, void *d,
                              void *d_layout, const void *algorithm, void *workspace, size_t bytes,
                              void *stream);
}
#undef FROM_TORCH

namespace turbofan::linear {
namespace lt {

// clang-format off
enum Type { F32 = 0, F16 = 2, BF16 = 14, E4M3 = 28, E5M2 = 29, COMPUTE_F32 = 68 };
// B's attribute follows each of A's.
enum Attribute { TRANSPOSE_A = 3, EPILOGUE = 7, BIAS = 8, A_SCALES = 17, A_SCALE_MODE = 31 };
enum Preference { MAX_WORKSPACE = 1, REDUCTIONS = 3, A_ALIGNMENT = 5 };
// clang-format on
constexpr uint32_t ADD_BIAS = 4, REDUCE_IN_COMPUTE_TYPE = 2, ALIGNMENT = 16;
constexpr uint64_t WORKSPACE_BYTES = 32 << 20;

struct Choice {
    uint64_t algorithm[8];
    size_t workspace;
    int status, unused[5];
};

using Object = std::unique_ptr<void, int (*)(void *)>;

static void raise_unless_ok(int status) {
    TORCH_CHECK(status == 0, "cuBLASLt failed: ", cublasLtGetStatusString(status));
}

template <typename... Arguments>
static Object make(int (*create)(void **, Arguments...), int (*destroy)(void *),
                   std::type_identity_t<Arguments>... arguments) {
    void *made = nullptr;
    raise_unless_ok(create(&made, arguments...));
    return {made, destroy};
}

static Type type_of(const Tensor &t) {
    return t.scalar_type() == at::kFloat ? F32 : t.scalar_type() == at::kHalf ? F16 : BF16;
}

static Type type_of(const Quantized &q) {
    if (!q.plain.scales.defined()) return type_of(q.plain.data);
    return q.layout.format == TFAN_E5M2 ? E5M2 : E4M3;
}

static int32_t scale_mode(tfan_scaling scaling) {
    constexpr int32_t OUTER_VECTOR = 3, RUNS_OF_128 = 4, TILES_OF_128 = 5;
    return scaling == TFAN_PER_ROW     ? OUTER_VECTOR
           : scaling == TFAN_PER_BLOCK ? RUNS_OF_128
                                       : TILES_OF_128;
}

static bool is_aligned(const Tensor &t) {
    return reinterpret_cast<uintptr_t>(data_of(t)) % ALIGNMENT == 0;
}

// A matrix whose lines along `dense` are what cuBLASLt calls columns. Null if they are not dense
// and aligned.
static Object layout_along(int dense, const Tensor &t, Type type) {
    const int64_t stride = t.stride(1 - dense);
    if (t.stride(dense) != 1 || stride < t.size(dense) ||
        stride * t.element_size() % ALIGNMENT != 0 || !is_aligned(t))
        return {nullptr, nullptr};
    return make(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, t.size(dense),
                t.size(1 - dense), stride);
}

// The alignment is the least that is taken, so that no result depends on an address.
static Object make_preference() {
    Object preference = make(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    const auto set = [&](int name, auto value) {
        raise_unless_ok(
            cublasLtMatmulPreferenceSetAttribute(preference.get(), name, &value, sizeof value));
    };
    set(MAX_WORKSPACE, WORKSPACE_BYTES);
    set(REDUCTIONS, REDUCE_IN_COMPUTE_TYPE);
    for (int matrix = 0; matrix < 4; matrix++) set(A_ALIGNMENT + matrix, ALIGNMENT);
    return preference;
}

} // namespace lt

bool add_product_by_cublaslt(const Tensor &result, const Quantized &a, const Quantized &b,
                             const OptionalTensor &bias, const Tensor &addend) {
    if (!result.is_cuda() || vendor_of(result) != Vendor::NVIDIA || cublasLtMatmul == nullptr ||
        at::cuda::getCurrentCUDABlasLtHandle == nullptr)
        return false;
    const lt::Object operation =
        lt::make(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy, lt::COMPUTE_F32, lt::F32);
    bool is_taken = true; // an older release refuses the newer scale modes
    const auto set = [&](int name, auto value) {
        is_taken &=
            cublasLtMatmulDescSetAttribute(operation.get(), name, static_cast<const void *>(&value),
                                           sizeof value) == 0;
    };
    const auto describe = [&](int index, const Quantized &factor) {
        const auto &[data, scales] = factor.plain;
        const int dense = data.stride(1) == 1;
        set(lt::TRANSPOSE_A + index, int32_t{dense != index});
        if (scales.defined()) set(lt::A_SCALES + index, data_of(scales));
        if (scales.defined() && factor.layout.scaling != TFAN_PER_TENSOR)
            set(lt::A_SCALE_MODE + index, lt::scale_mode(factor.layout.scaling));
        is_taken &= lt::is_aligned(scales);
        return lt::layout_along(dense, data, lt::type_of(factor));
    };
    const lt::Object lt_a = describe(0, b), lt_b = describe(1, a),
                     lt_c = lt::layout_along(1, addend, lt::type_of(addend)),
                     lt_d = lt::layout_along(1, result, lt::type_of(result));
    if (bias) set(lt::EPILOGUE, lt::ADD_BIAS), set(lt::BIAS, data_of(*bias));
    if (!(is_taken && lt_a && lt_b && lt_c && lt_d)) return false;

    Call call(result);
    cublasLtContext *handle = at::cuda::getCurrentCUDABlasLtHandle();
    static void *const preference = lt::make_preference().release();
    lt::Choice choice{};
    int found = 0;
    if (cublasLtMatmulAlgoGetHeuristic(handle, operation.get(), lt_a.get(), lt_b.get(), lt_c.get(),
                                       lt_d.get(), preference, 1, &choice, &found) != 0 ||
        found == 0)
        return false;
    const float one = 1;
    const auto [workspace, bytes] = call.workspace(choice.workspace);
    lt::raise_unless_ok(cublasLtMatmul(handle, operation.get(), &one, data_of(b.plain.data),
                                       lt_a.get(), data_of(a.plain.data), lt_b.get(), &one,
                                       data_of(addend), lt_c.get(), data_of(result), lt_d.get(),
                                       &choice, workspace, bytes, call.device.stream));
    return true;
}

} // namespace turbofan::linear
