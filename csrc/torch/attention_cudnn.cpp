// The cuDNN back end, which so far refuses every call.
#include "attention.h"

namespace turbofan {
namespace {

void refuse(const Problem &) {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "backend is 'cudnn', which is not built");
}

} // namespace

const Backend cudnn_backend{"cudnn", refuse, refuse,
                            [](const Problem &problem, const Gradients &) { refuse(problem); }};

bool cudnn_is_preferred(const Problem &) { return false; }

} // namespace turbofan
