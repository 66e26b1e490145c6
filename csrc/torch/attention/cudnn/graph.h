// Builds and runs operation graphs with the C API of the cuDNN that torch has loaded. Nothing of
// cuDNN is needed at build time: its functions are weak symbols, and its enums are fixed by its
// ABI.
#pragma once

#include <deque>

#include <c10/util/strides.h>

#include "common/glue.h"

struct cudnnContext;

namespace turbofan::attention::cudnn {

// clang-format off
enum class Dtype { FP32 = 0, FP16 = 2, INT32 = 4, BF16 = 9, BOOL = 11 };
enum class Pointwise {
    ADD = 0, MUL = 1, DIV = 6, SUB = 9, EXP = 13, LOG = 15, IDENTITY = 21, GE = 303, LT = 304,
    AND = 400, INDEX = 501, SELECT = 601,
};
enum class Reduction { SUM = 0, MAX = 3 };
// clang-format on

enum class Kind;
struct Setting;
class Descriptor;

// Owns descriptors, which point at each other, and so destroys them newest first.
class Descriptors {
  public:
    Descriptors() = default;
    Descriptors(const Descriptors &) = delete;
    Descriptors &operator=(const Descriptors &) = delete;
    ~Descriptors();

    Descriptor *draft(Kind kind, std::initializer_list<Setting> settings);
    Descriptor *make(Kind kind, std::initializer_list<Setting> settings);

  private:
    std::vector<void *> all_;
};

struct Layout {
    Dtype dtype = Dtype::FP32;
    c10::DimVector sizes, strides;

    static Layout dense(Dtype dtype, const c10::DimVector &sizes) {
        return {dtype, sizes, c10::contiguous_strides(sizes)};
    }

    bool operator==(const Layout &) const = default;

    [[nodiscard]] Layout as(Dtype other) const { return {other, sizes, strides}; }

    [[nodiscard]] Layout transposed() const {
        return {dtype,
                {sizes[0], sizes[1], sizes[3], sizes[2]},
                {strides[0], strides[1], strides[3], strides[2]}};
    }
};

// A tensor of a graph. The default one is absent.
struct Value {
    Descriptor *descriptor = nullptr;
    Layout layout;
};

// A graph is described, then compiled, and can then be run any number of times.
class Graph {
  public:
    // The memory at index `slot` of run's pointers, aligned to 16 bytes.
    Value operand(size_t slot, const Layout &layout);

    Value constant(float value);
    Value constant(int32_t value);

    // A value that never reaches memory.
    Value inner(const Layout &layout);

    // y = mode(x, b), or for SELECT, t ? x : b. It is computed in y's dtype, or fp32 for 16 bits.
    Value pointwise(Pointwise mode, const Value &y, const Value &x, const Value &b = {},
                    const Value &t = {});

    // Each element's position along `axis`.
    Value index(const Value &like, int64_t axis, Dtype precision);

    // Over the dimensions in which y is smaller than x.
    Value reduce(Reduction mode, const Value &y, const Value &x);

    // c = a b, where m, n and k may give each batch entry smaller sizes.
    Value matmul(const Value &c, const Value &a, const Value &b, const Value &m, const Value &n,
                 const Value &k);

    Value transpose(const Value &x, Dtype dtype);

    // Takes the first engine that cuDNN's heuristic suggests and that builds.
    void compile(cudnnContext *handle);

    void run(cudnnContext *handle, Call &call, c10::ArrayRef<void *> pointers) const;

  private:
    struct Source {
        size_t slot;
        void *constant;
    };

    Descriptors owned_;
    std::vector<Descriptor *> operations_;
    std::vector<int64_t> ids_; // of the tensors that need a pointer
    std::vector<Source> sources_;
    std::deque<uint32_t> constants_;
    int64_t next_id_ = 1, workspace_bytes_ = 0;
    Descriptor *plan_ = nullptr;

    Value constant(uint32_t bits, Dtype dtype);
    Value tensor(const Layout &layout, bool is_virtual, bool is_by_value);
    void add(Kind kind, std::initializer_list<Setting> settings);
    Value pointwise(Descriptor *settings, const Value &y, const Value &x, const Value &b,
                    const Value &t);
};

} // namespace turbofan::attention::cudnn
