#include "graph.h"

#include <bit>

#define FROM_TORCH __attribute__((weak, visibility("default")))
extern "C" {
FROM_TORCH const char *cudnnGetErrorString(int status);
FROM_TORCH void cudnnGetLastErrorString(char *message, size_t size);
FROM_TORCH int cudnnBackendCreateDescriptor(int kind, void **descriptor);
FROM_TORCH int cudnnBackendDestroyDescriptor(void *descriptor);
FROM_TORCH int cudnnBackendSetAttribute(void *descriptor, int name, int type, int64_t count,
                                        const void *values);
FROM_TORCH int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room,
                                        int64_t *count, void *values);
FROM_TORCH int cudnnBackendFinalize(void *descriptor);
FROM_TORCH int cudnnBackendExecute(cudnnContext *handle, void *plan, void *pointers);
}
#undef FROM_TORCH

namespace turbofan::attention::cudnn {

// clang-format off
enum class Kind {
    POINTWISE = 0, ENGINE_CONFIG = 3, HEURISTIC = 4, PLAN = 5, POINTWISE_OP = 13, GRAPH = 15,
    POINTERS = 16, TENSOR = 17, MATMUL = 18, MATMUL_OP = 19, REDUCTION = 21, REDUCTION_OP = 22,
    RESHAPE_OP = 31,
};
enum Attribute {
    POINTWISE_MODE = 0, POINTWISE_PRECISION = 1, POINTWISE_AXIS = 9,
    HEURISTIC_MODE = 200, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS = 202,
    PLAN_HANDLE = 400, PLAN_ENGINE_CONFIG = 401, PLAN_WORKSPACE_SIZE = 402,
    POINTWISE_OP_SETTINGS = 750, POINTWISE_OP_X = 751, POINTWISE_OP_B = 752, POINTWISE_OP_Y = 753,
    POINTWISE_OP_T = 758,
    GRAPH_HANDLE = 800, GRAPH_OPS = 801,
    TENSOR_ALIGNMENT = 900, TENSOR_DTYPE = 901, TENSOR_SIZES = 902, TENSOR_STRIDES = 903,
    TENSOR_ID = 906, TENSOR_IS_VIRTUAL = 907, TENSOR_IS_BY_VALUE = 908,
    POINTERS_IDS = 1000, POINTERS_DATA = 1001, POINTERS_WORKSPACE = 1003,
    MATMUL_PRECISION = 1500, MATMUL_OP_A = 1520, MATMUL_OP_B = 1521, MATMUL_OP_C = 1522,
    MATMUL_OP_SETTINGS = 1523, MATMUL_OP_M = 1525, MATMUL_OP_N = 1526, MATMUL_OP_K = 1527,
    REDUCTION_MODE = 1600, REDUCTION_PRECISION = 1601,
    REDUCTION_OP_X = 1610, REDUCTION_OP_Y = 1611, REDUCTION_OP_SETTINGS = 1612,
    RESHAPE_OP_X = 2200, RESHAPE_OP_Y = 2201,
};
enum class Heuristic { FAST = 3 };

// cuDNN's tag for the type of an attribute's values.
template <typename> constexpr int TAG = -1;
template <> constexpr int TAG<cudnnContext *> = 0;
template <> constexpr int TAG<Dtype> = 1;
template <> constexpr int TAG<bool> = 2;
template <> constexpr int TAG<int64_t> = 3;
template <> constexpr int TAG<void *> = 6;
template <> constexpr int TAG<Heuristic> = 8;
template <> constexpr int TAG<Pointwise> = 14;
template <> constexpr int TAG<Descriptor *> = 15;
template <> constexpr int TAG<Reduction> = 18;
// clang-format on

static std::string explanation(int status) {
    std::array<char, 1024> detail{};
    cudnnGetLastErrorString(detail.data(), detail.size());
    return c10::str(cudnnGetErrorString(status), ". ", detail.data());
}

static void raise_unless_ok(int status) {
    const bool unsupported = status / 1000 == 3;
    TORCH_CHECK_NOT_IMPLEMENTED(!unsupported,
                                "cuDNN does not support this call: ", explanation(status));
    TORCH_CHECK(status == 0, "cuDNN failed: ", explanation(status));
}

// One attribute of a descriptor, with one value or an array of them. A null descriptor is left out.
struct Setting {
    Attribute name;
    int tag;
    int64_t count;
    const void *values;

    template <typename T>
    Setting(Attribute attribute, c10::ArrayRef<T> array)
        : name(attribute), tag(TAG<T>), count(static_cast<int64_t>(array.size())),
          values(static_cast<const void *>(array.data())) {
        static_assert(TAG<T> >= 0);
    }
    template <typename T>
    Setting(Attribute attribute, const T &value) : Setting(attribute, c10::ArrayRef<T>(&value, 1)) {
        if constexpr (std::is_same_v<T, Descriptor *>) count = value != nullptr;
    }
};

Descriptors::~Descriptors() {
    for (; !all_.empty(); all_.pop_back()) cudnnBackendDestroyDescriptor(all_.back());
}

Descriptor *Descriptors::draft(Kind kind, std::initializer_list<Setting> settings) {
    void *made = nullptr;
    raise_unless_ok(cudnnBackendCreateDescriptor(static_cast<int>(kind), &made));
    all_.push_back(made);
    for (const Setting &s : settings)
        if (s.count > 0)
            raise_unless_ok(cudnnBackendSetAttribute(made, s.name, s.tag, s.count, s.values));
    return static_cast<Descriptor *>(made);
}

Descriptor *Descriptors::make(Kind kind, std::initializer_list<Setting> settings) {
    Descriptor *made = draft(kind, settings);
    raise_unless_ok(cudnnBackendFinalize(made));
    return made;
}

Value Graph::operand(size_t slot, const Layout &layout) {
    ids_.push_back(next_id_);
    sources_.push_back({slot, nullptr});
    return tensor(layout, false, false);
}

Value Graph::constant(float value) { return constant(std::bit_cast<uint32_t>(value), Dtype::FP32); }

Value Graph::constant(int32_t value) {
    return constant(std::bit_cast<uint32_t>(value), Dtype::INT32);
}

Value Graph::inner(const Layout &layout) { return tensor(layout, true, false); }

Value Graph::pointwise(Pointwise mode, const Value &y, const Value &x, const Value &b,
                       const Value &t) {
    const Dtype dtype = y.layout.dtype;
    const Dtype precision = dtype == Dtype::INT32 || dtype == Dtype::BOOL ? dtype : Dtype::FP32;
    return pointwise(
        owned_.make(Kind::POINTWISE, {{POINTWISE_MODE, mode}, {POINTWISE_PRECISION, precision}}), y,
        x, b, t);
}

Value Graph::index(const Value &like, int64_t axis, Dtype precision) {
    Descriptor *settings = owned_.make(Kind::POINTWISE, {{POINTWISE_MODE, Pointwise::INDEX},
                                                         {POINTWISE_PRECISION, precision},
                                                         {POINTWISE_AXIS, axis}});
    return pointwise(settings, inner(like.layout.as(Dtype::INT32)), like, {}, {});
}

Value Graph::reduce(Reduction mode, const Value &y, const Value &x) {
    Descriptor *settings =
        owned_.make(Kind::REDUCTION, {{REDUCTION_PRECISION, Dtype::FP32}, {REDUCTION_MODE, mode}});
    add(Kind::REDUCTION_OP, {{REDUCTION_OP_SETTINGS, settings},
                             {REDUCTION_OP_X, x.descriptor},
                             {REDUCTION_OP_Y, y.descriptor}});
    return y;
}

Value Graph::matmul(const Value &c, const Value &a, const Value &b, const Value &m, const Value &n,
                    const Value &k) {
    Descriptor *settings = owned_.make(Kind::MATMUL, {{MATMUL_PRECISION, Dtype::FP32}});
    add(Kind::MATMUL_OP, {{MATMUL_OP_A, a.descriptor},
                          {MATMUL_OP_B, b.descriptor},
                          {MATMUL_OP_C, c.descriptor},
                          {MATMUL_OP_SETTINGS, settings},
                          {MATMUL_OP_M, m.descriptor},
                          {MATMUL_OP_N, n.descriptor},
                          {MATMUL_OP_K, k.descriptor}});
    return c;
}

Value Graph::transpose(const Value &x, Dtype dtype) {
    Value y = inner(x.layout.transposed().as(dtype));
    add(Kind::RESHAPE_OP, {{RESHAPE_OP_X, x.descriptor}, {RESHAPE_OP_Y, y.descriptor}});
    return y;
}

void Graph::compile(cudnnContext *handle) {
    Descriptor *graph =
        owned_.make(Kind::GRAPH, {{GRAPH_OPS, c10::ArrayRef(operations_)}, {GRAPH_HANDLE, handle}});
    Descriptor *heuristic =
        owned_.make(Kind::HEURISTIC, {{HEURISTIC_GRAPH, graph}, {HEURISTIC_MODE, Heuristic::FAST}});
    int64_t count = 0;
    raise_unless_ok(cudnnBackendGetAttribute(heuristic, HEURISTIC_RESULTS, TAG<Descriptor *>, 0,
                                             &count, nullptr));
    std::vector<Descriptor *> configs(count);
    for (Descriptor *&config : configs) config = owned_.draft(Kind::ENGINE_CONFIG, {});
    if (count > 0)
        raise_unless_ok(cudnnBackendGetAttribute(heuristic, HEURISTIC_RESULTS, TAG<Descriptor *>,
                                                 count, &count,
                                                 static_cast<void *>(configs.data())));

    int status = 3000; // not supported
    for (int64_t i = 0; i < count && status != 0; i++) {
        plan_ = owned_.draft(Kind::PLAN, {{PLAN_ENGINE_CONFIG, configs[i]}, {PLAN_HANDLE, handle}});
        status = cudnnBackendFinalize(plan_);
    }
    raise_unless_ok(status);
    raise_unless_ok(cudnnBackendGetAttribute(plan_, PLAN_WORKSPACE_SIZE, TAG<int64_t>, 1, &count,
                                             &workspace_bytes_));
}

void Graph::run(cudnnContext *handle, Call &call, c10::ArrayRef<void *> pointers) const {
    std::vector<void *> data;
    data.reserve(sources_.size());
    for (const auto &[slot, constant] : sources_)
        data.push_back(constant ? constant : pointers[slot]);
    void *const workspace = call.workspace(workspace_bytes_).data;
    Descriptors owned;
    Descriptor *bound = owned.make(Kind::POINTERS, {{POINTERS_WORKSPACE, workspace},
                                                    {POINTERS_DATA, c10::ArrayRef(data)},
                                                    {POINTERS_IDS, c10::ArrayRef(ids_)}});
    raise_unless_ok(cudnnBackendExecute(handle, plan_, bound));
}

Value Graph::constant(uint32_t bits, Dtype dtype) {
    ids_.push_back(next_id_);
    sources_.push_back({0, &constants_.emplace_back(bits)});
    return tensor(Layout::dense(dtype, {1, 1, 1, 1}), false, true);
}

Value Graph::tensor(const Layout &layout, bool is_virtual, bool is_by_value) {
    const int64_t id = next_id_++, alignment = 16;
    return {owned_.make(Kind::TENSOR, {{TENSOR_DTYPE, layout.dtype},
                                       {TENSOR_SIZES, c10::IntArrayRef(layout.sizes)},
                                       {TENSOR_STRIDES, c10::IntArrayRef(layout.strides)},
                                       {TENSOR_ID, id},
                                       {TENSOR_ALIGNMENT, alignment},
                                       {TENSOR_IS_VIRTUAL, is_virtual},
                                       {TENSOR_IS_BY_VALUE, is_by_value}}),
            layout};
}

void Graph::add(Kind kind, std::initializer_list<Setting> settings) {
    operations_.push_back(owned_.make(kind, settings));
}

Value Graph::pointwise(Descriptor *settings, const Value &y, const Value &x, const Value &b,
                       const Value &t) {
    add(Kind::POINTWISE_OP, {{POINTWISE_OP_SETTINGS, settings},
                             {POINTWISE_OP_X, x.descriptor},
                             {POINTWISE_OP_Y, y.descriptor},
                             {POINTWISE_OP_B, b.descriptor},
                             {POINTWISE_OP_T, t.descriptor}});
    return y;
}

} // namespace turbofan::attention::cudnn
