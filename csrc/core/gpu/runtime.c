/* The part of runtime.h that is the same for both vendors: keeping their runtimes' answers. */
#include <pthread.h>
#include <stdatomic.h>

#include "runtime_vendor.h"

enum { MAX_GPUS = 64, RESIDENCY_SLOTS = 256 };

static pthread_mutex_t cache_lock = PTHREAD_MUTEX_INITIALIZER;
static gpu_facts known_facts[MAX_GPUS];
static atomic_bool facts_are_known[MAX_GPUS];

tfan_status gpu_select(const tfan_device *device, gpu_facts *facts) {
    const int gpu = device->gpu;
    REQUIRE(gpu >= 0 && gpu < MAX_GPUS, TFAN_INVALID, "gpu is %d; it must be from 0 to %d", gpu,
            MAX_GPUS - 1);
    /* Also binds a context on a thread that has made no GPU call yet, such as autograd's. */
    TRY(make_gpu_current(gpu));
    if (!atomic_load(&facts_are_known[gpu])) {
        TRY(read_gpu_facts(gpu, facts));
        facts->all_sms = facts->sms;
        pthread_mutex_lock(&cache_lock);
        if (!atomic_load(&facts_are_known[gpu])) known_facts[gpu] = *facts;
        atomic_store(&facts_are_known[gpu], true);
        pthread_mutex_unlock(&cache_lock);
    }
    *facts = known_facts[gpu];
    narrow_to_stream(device, facts);
    return success();
}

const gpu_facts *selected_facts(const tfan_device *device) { return &known_facts[device->gpu]; }

tfan_status gpu_resident_blocks(const gpu_launch *launch, const tfan_device *device, int *blocks) {
    /* The runtime takes microseconds to answer, so answers are kept in a direct-mapped table. */
    static struct {
        const void *kernel;
        uint64_t shape;
        int blocks;
    } answers[RESIDENCY_SLOTS];
    gpu_facts facts = *selected_facts(device);
    narrow_to_stream(device, &facts);
    const uint64_t shape = (uint64_t)facts.sms << 52 | (uint64_t)launch->shared_bytes << 32 |
                           (uint64_t)launch->threads << 16 | (uint64_t)launch->cluster << 8 |
                           (uint64_t)device->gpu;
    const size_t slot = (((uintptr_t)launch->kernel ^ shape) * 0x9E3779B97F4A7C15u) >> 56;

    tfan_status status = success();
    pthread_mutex_lock(&cache_lock);
    if (answers[slot].kernel != launch->kernel || answers[slot].shape != shape) {
        status = ask_resident_blocks(launch, device, facts.sms, &answers[slot].blocks);
        answers[slot].kernel = status.code == TFAN_OK ? launch->kernel : NULL;
        answers[slot].shape = shape;
    }
    *blocks = answers[slot].blocks;
    pthread_mutex_unlock(&cache_lock);
    TRY(status);
    REQUIRE(*blocks > 0, TFAN_RUNTIME, "the GPU has no room for a block of %d threads",
            launch->threads);
    return success();
}
