/* csrc/core/gpu/runtime.h on the emulator, and the functions that the pytest plugin calls. */
#include <algorithm>
#include <csignal>
#include <cstring>
#include <mutex>

#include "machine.h"

using namespace emulator;

std::map<const void *, int64_t> emulator::launches_by_kernel;

namespace {

/* Launches get only a few of them, as in a green context. */
constexpr int ALL_SMS = 132;

std::mutex one_launch_at_a_time;
int sms = 1, capability = 90;
int64_t faults;

int most_shared_bytes() {
    if (IS_AMD) return 64 << 10;
    return capability == 90 ? MAX_SHARED_BYTES : (capability == 80 ? 163 : 99) << 10;
}

/* While it lives, a bad address ends the launch and not the process. */
class BadAddressHandler {
    struct sigaction earlier;

  public:
    BadAddressHandler() {
        struct sigaction action = {};
        action.sa_flags = SA_SIGINFO | SA_NODEFER;
        action.sa_sigaction = [](int, siginfo_t *signal, void *) {
            fault("the address %p is outside any memory", signal->si_addr);
        };
        sigaction(SIGSEGV, &action, &earlier);
    }
    ~BadAddressHandler() { sigaction(SIGSEGV, &earlier, nullptr); }
};

} // namespace

tfan_status gpu_select(const tfan_device *, gpu_facts *facts) {
    *facts = {.sms = sms,
              .all_sms = ALL_SMS,
              .lanes = LANES,
              .capability = IS_AMD ? 0 : capability,
              .max_cluster = !IS_AMD && capability == 90 ? 2 : 1,
              .shared_bytes = most_shared_bytes(),
              .bytes_per_us = 0, /* so no matrix is too small for a kernel that saves bytes */
              .dependent_launch = !IS_AMD};
    return success();
}

tfan_status gpu_run(const gpu_launch *launch, const tfan_device *) {
    if (launch->blocks == 0) return success();
    REQUIRE(launch->blocks <= INT32_MAX, TFAN_UNSUPPORTED,
            "the call needs %lld blocks; a launch can have 2^31 - 1", (long long)launch->blocks);
    REQUIRE(launch->kernel && launch->blocks > 0 && launch->threads > 0 &&
                launch->threads <= MAX_WARPS * LANES && launch->shared_bytes >= 0 &&
                launch->shared_bytes <= most_shared_bytes(),
            TFAN_RUNTIME, "the GPU cannot launch %lld blocks of %d threads and %d shared bytes",
            (long long)launch->blocks, launch->threads, launch->shared_bytes);
    REQUIRE(launch->cluster <= 1 || (launch->cluster == 2 && launch->blocks % 2 == 0 && sms > 1),
            TFAN_RUNTIME, "the emulator cannot run %lld blocks in clusters of %d",
            (long long)launch->blocks, launch->cluster);
    const std::lock_guard lock(one_launch_at_a_time);
    const BadAddressHandler handler;
    launches_by_kernel[launch->kernel]++;
    run_grid(*launch, sms);
    faults += !machine.failure.empty();
    REQUIRE(machine.failure.empty(), TFAN_RUNTIME, "emulated GPU: %s (see stderr)",
            machine.failure.c_str());
    return success();
}

tfan_status gpu_resident_blocks(const gpu_launch *, const tfan_device *, int *blocks) {
    *blocks = sms;
    return success();
}

tfan_status gpu_zero(void *data, size_t bytes, const tfan_device *) {
    std::fill_n((char *)data, bytes, 0);
    return success();
}

/* With the limits of cuTensorMapEncodeTiled. */
tfan_status gpu_encode_tensor_map(tensor_map *map, const tensor_map_spec *spec) {
    const TensorMap tensor = {*spec, TensorMap::TAG};
    const int size = spec->element_bytes, swizzle = spec->swizzle_bytes;
    REQUIRE((uintptr_t)map % 64 == 0, TFAN_RUNTIME, "a tensor map must be aligned to 64 bytes");
    REQUIRE(spec->data && aligned_16(spec->data), TFAN_RUNTIME, "a tensor map cannot start at %p",
            spec->data);
    REQUIRE((size == 1 || size == 2 || size == 4) && spec->rank > 0 &&
                spec->rank <= TENSOR_MAP_MAX_RANK,
            TFAN_RUNTIME, "a tensor map cannot have rank %d and elements of %d bytes", spec->rank,
            size);
    for (int i = 0; i < spec->rank; i++) {
        const long long extent = spec->sizes[i], stride = i > 0 ? spec->strides[i - 1] : 0;
        REQUIRE(extent > 0 && extent <= 1ll << 32, TFAN_RUNTIME,
                "size %d of a tensor map is %lld; it must be from 1 to 2^32", i, extent);
        REQUIRE(
            stride >= 0 && stride < (1ll << 40) / size && stride * size % 16 == 0, TFAN_RUNTIME,
            "stride %d of a tensor map is %lld; in bytes it must be a multiple of 16 below 2^40", i,
            stride);
        REQUIRE(spec->box[i] > 0 && spec->box[i] <= MAX_BOX_SIDE, TFAN_RUNTIME,
                "side %d of a box is %d; it must be from 1 to 256", i, spec->box[i]);
    }
    const int row = (int)tensor.row_bytes();
    const bool suits_swizzle =
        swizzle == 0 || (row == swizzle && (row == 32 || row == 64 || row == 128));
    REQUIRE(row % 16 == 0 && suits_swizzle && tensor.box_bytes() <= MAX_SHARED_BYTES, TFAN_RUNTIME,
            "a box cannot have %llu bytes in rows of %d, with a swizzle of %d",
            (unsigned long long)tensor.box_bytes(), row, swizzle);
    static_assert(sizeof tensor <= sizeof *map);
    memcpy(map, &tensor, sizeof tensor);
    return success();
}

extern "C" {

/* The linker sends every claim of scratch through here. It gets NaNs, so that what is read before
 * it is written shows. */
decltype(check_workspace) __real_check_workspace;

tfan_status __wrap_check_workspace(tfan_workspace workspace, size_t needed) {
    TRY(__real_check_workspace(workspace, needed));
    if (workspace.data) memset(workspace.data, 0xFF, workspace.bytes);
    return success();
}

TFAN_API void emulator_configure(int sm_count, int gpu, uint64_t seed) {
    capability = gpu;
    sms = sm_count;
    machine.random_state = seed;
}

TFAN_API int64_t emulator_faults() { return faults; }

TFAN_API int64_t emulator_launches() {
    int64_t total = 0;
    for (const auto &[kernel, launches] : launches_by_kernel) total += launches;
    return total;
}
}
