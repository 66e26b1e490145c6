// Composite operators whose products follow autocast.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace turbofan {

template <auto Kernel, c10::DeviceType Device, size_t... Spared> struct UnderAutocast;

template <typename Result, typename... Arguments, Result (*Kernel)(Arguments...),
          c10::DeviceType Device, size_t... Spared>
struct UnderAutocast<Kernel, Device, Spared...> {
    template <size_t Position> static auto cast(const auto &argument) {
        using namespace at::autocast;
        return ((Position == Spared) || ...)
                   ? argument
                   : cached_cast(get_autocast_dtype(Device), argument, Device);
    }

    static Result kernel(Arguments... arguments) {
        const c10::impl::ExcludeDispatchKeyGuard below_autocast(
            at::autocast::get_autocast_dispatch_key_from_device_type(Device));
        return [&]<size_t... Position>(std::index_sequence<Position...>) {
            return Kernel(cast<Position>(arguments)...);
        }(std::index_sequence_for<Arguments...>());
    }
};

// Autocast casts each floating tensor among the arguments, but for those at the `Spared` positions.
template <auto Kernel, size_t... Spared>
void implement_with_autocast(torch::Library &library, const char *name) {
    using OnCpu = UnderAutocast<Kernel, at::kCPU, Spared...>;
    using OnGpu = UnderAutocast<Kernel, at::kCUDA, Spared...>;
    library.impl(name, TORCH_FN(Kernel));
    library.impl(name, c10::DispatchKey::AutocastCPU, TORCH_FN(OnCpu::kernel));
    library.impl(name, c10::DispatchKey::AutocastCUDA, TORCH_FN(OnGpu::kernel));
}

} // namespace turbofan
