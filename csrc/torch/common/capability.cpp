// Lets tests ask what another GPU would get, and run that choice on the device that they have.
#include "capability.h"

#include <torch/library.h>

namespace turbofan {
namespace {

void begin_stand_in(bool is_amd, int64_t capability, int64_t cuda_version, int64_t cudnn_version) {
    stand_in_gpu = {
        {is_amd ? Vendor::AMD : Vendor::NVIDIA, static_cast<int>(capability), cuda_version},
        cudnn_version};
}

void end_stand_in() { stand_in_gpu.reset(); }

TORCH_LIBRARY_FRAGMENT(turbofan, library) {
    library.def(
        "_begin_stand_in(bool is_amd, int capability, int cuda_version, int cudnn_version) -> ()",
        TORCH_FN(begin_stand_in));
    library.def("_end_stand_in() -> ()", TORCH_FN(end_stand_in));
}

} // namespace
} // namespace turbofan
