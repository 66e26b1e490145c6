// Compiles cuDNN's plans and keeps them. A plan is not thread-safe, so it is launched under a lock.
#include <bitset>
#include <list>
#include <mutex>

#include <ATen/record_function.h>

#include "cudnn.h"

namespace at::native {
// This thread's handle for the current device, set to torch's current stream.
__attribute__((weak, visibility("default"))) cudnnContext *getCudnnHandle();
} // namespace at::native

extern "C" {
__attribute__((weak, visibility("default"))) size_t cudnnGetVersion();
__attribute__((weak, visibility("default"))) int cudaStreamIsCapturing(void *stream, int *status);
}

namespace turbofan::attention::cudnn {
namespace {

struct Plan {
    AttentionSpec spec;
    std::unique_ptr<Graph> graph;
    bool captured = false; // a CUDA graph may replay its kernels at any time
};

// Never destroyed: at exit, CUDA may have gone first.
struct Plans {
    std::mutex mutex;
    std::list<Plan> plans;
};

// The GPUs on which this thread has a handle.
thread_local std::bitset<256> has_handle;

cudnnContext *handle_for(const Call &call) {
    TORCH_CHECK(call.device.kind == TFAN_GPU, "cuDNN runs only on a real GPU");
    cudnnContext *handle = at::native::getCudnnHandle();
    has_handle.set(call.device.gpu);
    return handle;
}

bool is_capturing(const Call &call) {
    int capturing = 0;
    TORCH_CHECK(call.device.kind != TFAN_GPU ||
                    cudaStreamIsCapturing(call.device.stream, &capturing) == 0,
                "CUDA could not say whether the current stream is being captured");
    return capturing != 0;
}

std::unique_ptr<Graph> compiled(const AttentionSpec &spec, const Call &call) {
    RECORD_USER_SCOPE("turbofan::compile_cudnn_plan");
    cudnnContext *handle = handle_for(call);
    auto graph = std::make_unique<Graph>();
    describe(*graph, spec);
    graph->compile(handle);
    return graph;
}

void launch(const Graph &graph, Call &call, const Pointers &pointers) {
    RECORD_USER_SCOPE("turbofan::run_cudnn_plan");
    graph.run(handle_for(call), call, pointers);
}

int64_t capacity() {
    const char *text = std::getenv("TURBOFAN_CUDNN_PLANS");
    if (text == nullptr || *text == '\0') return 128;
    char *end = nullptr;
    const int64_t count = std::strtoll(text, &end, 10);
    TORCH_CHECK_VALUE(*end == '\0' && count > 0, "TURBOFAN_CUDNN_PLANS is '", text,
                      "'; it must be a positive whole number");
    return count;
}

void evict(std::list<Plan> &plans) {
    int64_t room = capacity();
    plans.remove_if([&](const Plan &plan) { return !plan.captured && room-- <= 0; });
}

// Compiles and launches. Null if cuDNN fails at either.
std::unique_ptr<Graph> tried(const AttentionSpec &spec, Call &call, const Pointers &pointers) {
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

} // namespace

int64_t loaded_version() {
    if (stand_in_gpu) return stand_in_gpu->cudnn_version;
    static const bool is_loaded = at::native::getCudnnHandle != nullptr &&
                                  cudnnGetVersion != nullptr && cudaStreamIsCapturing != nullptr;
    static const auto version = is_loaded ? static_cast<int64_t>(cudnnGetVersion()) : 0;
    return version;
}

bool run_recent_plan(const AttentionSpec &spec, Call &call, const Pointers &pointers) {
    static Plans &kept = *new Plans;
    auto &[mutex, plans] = kept;
    const bool capturing = is_capturing(call);
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find(plans, spec, &Plan::spec);
    if (found == plans.end())
        plans.push_front({spec, compiled(spec, call)});
    else
        plans.splice(plans.begin(), plans, found);
    Plan &plan = plans.front();
    plan.captured |= capturing;
    if (!capturing) evict(plans);
    launch(*plan.graph, call, pointers);
    return true;
}

bool run_first_plan(const AttentionSpec &spec, Call &call, const Pointers &pointers) {
    static Plans &kept = *new Plans;
    auto &[mutex, plans] = kept;
    const bool capturing = is_capturing(call);
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find(plans, spec, &Plan::spec);
    if (found == plans.end()) {
        if (std::ssize(plans) >= capacity()) return false;
        plans.push_back({spec, capturing ? nullptr : tried(spec, call, pointers)});
        return plans.back().graph != nullptr;
    }
    if (!found->graph || (capturing && !has_handle[call.device.gpu])) return false;
    launch(*found->graph, call, pointers);
    return true;
}

} // namespace turbofan::attention::cudnn
