// Compiles cuDNN's plans and keeps them. A plan is not thread-safe, so it is launched under a lock.
#pragma once

#include <ATen/record_function.h>

#include <bitset>
#include <list>
#include <mutex>

#include "attention.h"

extern "C" FROM_TORCH int cudaStreamIsCapturing(void *stream, int *status);

namespace turbofan::cudnn {

using Pointers = std::array<void *, SLOTS>;

class Plans {
  public:
    virtual ~Plans() = default;

    // False if there is no plan for `spec`.
    virtual bool run(const AttentionSpec &spec, Call &call, const Pointers &pointers) = 0;

  protected:
    struct Plan {
        AttentionSpec spec;
        std::unique_ptr<Graph> graph;
        bool captured = false; // a CUDA graph may replay its kernels at any time
    };

    std::mutex mutex_;
    std::list<Plan> plans_;

    // The GPUs on which this thread has a handle.
    static inline thread_local std::bitset<256> has_handle_;

    static cudnnContext *handle_for(const Call &call) {
        TORCH_CHECK(call.device.kind == TFAN_GPU, "cuDNN runs only on a real GPU");
        cudnnContext *handle = at::native::getCudnnHandle();
        has_handle_.set(call.device.gpu);
        return handle;
    }

    static bool is_capturing(const Call &call) {
        int capturing = 0;
        TORCH_CHECK(call.device.kind != TFAN_GPU ||
                        cudaStreamIsCapturing(call.device.stream, &capturing) == 0,
                    "CUDA could not say whether the current stream is being captured");
        return capturing != 0;
    }

    static std::unique_ptr<Graph> compiled(const AttentionSpec &spec, const Call &call) {
        RECORD_USER_SCOPE("turbofan::compile_cudnn_plan");
        cudnnContext *handle = handle_for(call);
        auto graph = std::make_unique<Graph>();
        AttentionGraph attention(*graph, spec);
        spec.has(DOUT) ? attention.backward() : attention.forward();
        graph->compile(handle);
        return graph;
    }

    static void launch(const Graph &graph, Call &call, const Pointers &pointers) {
        RECORD_USER_SCOPE("turbofan::run_cudnn_plan");
        graph.run(handle_for(call), call, pointers);
    }

    static int64_t capacity() {
        const char *text = std::getenv("TURBOFAN_CUDNN_PLANS");
        if (text == nullptr || *text == '\0') return 128;
        char *end = nullptr;
        const int64_t count = std::strtoll(text, &end, 10);
        TORCH_CHECK_VALUE(*end == '\0' && count > 0, "TURBOFAN_CUDNN_PLANS is '", text,
                          "'; it must be a positive whole number");
        return count;
    }
};

// For backend="cudnn": runs every call or raises. It keeps the plans that were used last, in that
// order, and those that were captured.
class RecentPlans : public Plans {
  public:
    bool run(const AttentionSpec &spec, Call &call, const Pointers &pointers) override {
        const bool capturing = is_capturing(call);
        const std::lock_guard lock(mutex_);
        const auto found = std::ranges::find(plans_, spec, &Plan::spec);
        if (found == plans_.end())
            plans_.push_front({spec, compiled(spec, call)});
        else
            plans_.splice(plans_.begin(), plans_, found);
        Plan &plan = plans_.front();
        plan.captured |= capturing;
        if (!capturing) evict();
        launch(*plan.graph, call, pointers);
        return true;
    }

  private:
    void evict() {
        int64_t room = capacity();
        plans_.remove_if([&](const Plan &plan) { return !plan.captured && room-- <= 0; });
    }
};

// For "auto": only the first specs get a plan, which bounds the time spent compiling. One that
// cuDNN refuses gets none, nor does one that is first met in a capture, which compiling or making a
// handle could spoil. Nothing is dropped or tried again, so a recomputed forward gives the same
// bits.
class FirstPlans : public Plans {
  public:
    bool run(const AttentionSpec &spec, Call &call, const Pointers &pointers) override {
        const bool capturing = is_capturing(call);
        const std::lock_guard lock(mutex_);
        const auto found = std::ranges::find(plans_, spec, &Plan::spec);
        if (found == plans_.end()) {
            if (std::ssize(plans_) >= capacity()) return false;
            plans_.push_back({spec, capturing ? nullptr : tried(spec, call, pointers)});
            return plans_.back().graph != nullptr;
        }
        if (!found->graph || (capturing && !has_handle_[call.device.gpu])) return false;
        launch(*found->graph, call, pointers);
        return true;
    }

  private:
    // Compiles and launches. Null if cuDNN fails at either.
    static std::unique_ptr<Graph> tried(const AttentionSpec &spec, Call &call,
                                        const Pointers &pointers) {
        try {
            std::unique_ptr<Graph> graph = compiled(spec, call);
            launch(*graph, call, pointers);
            return graph;
        } catch (const c10::OutOfMemoryError &) {
            throw;
        } catch (const c10::Error &) {
            return nullptr;
        }
    }
};

} // namespace turbofan::cudnn
