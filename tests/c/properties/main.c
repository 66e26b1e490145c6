/* properties cpu|gpu TRIAL FIRST_SEED COUNT
 *
 * It names each trial as it starts, so the last line of its output says what to run again. */

/* For setenv(). NOLINTNEXTLINE(bugprone-reserved-identifier) */
#define _DEFAULT_SOURCE

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

__attribute__((weak)) void emulator_configure(int sms, int capability, uint64_t seed);

bool on_gpu;

static struct {
    int sms, capability;
    uint64_t seed;
} emulated;

void fail(const char *expected, const char *detail) {
    (void)fprintf(stderr, "expected: %s. %s\n", expected, detail);
    _Exit(1);
}

/* The last worker starts first and so takes every task, in the scratch at the workspace's end. */
static void run_workers(int64_t workers, tfan_worker_fn work, void *job) {
    for (int64_t worker = workers; worker-- > 0;) work(worker, worker + 1, job);
}

tfan_device draw_device(void) {
    return (tfan_device){.kind = on_gpu ? TFAN_GPU : TFAN_CPU,
                         .threads = (int)between(-1, 4),
                         .run_workers = one_in(8) ? NULL : run_workers};
}

void emulate_sm90(void) { emulated.capability = 90; }

static size_t run_valid(api_call call, const tfan_device *device, uint8_t fill) {
    /* The same schedule each time, since atomic additions round by their order. */
    if (on_gpu) emulator_configure(emulated.sms, emulated.capability, emulated.seed);
    size_t bytes = 0;
    tfan_status status = call.query ? call.query(call.params, device, &bytes) : (tfan_status){0};
    expect(status.code == TFAN_OK, "a valid query succeeds", status.why);
    prepare_buffers(fill);
    status = call.run(call.params, device, scratch_of(bytes, fill));
    expect(status.code == TFAN_OK, "a valid call succeeds", status.why);
    EXPECT(inputs_are_untouched());
    return bytes;
}

void expect_success(api_call call) {
    const tfan_device device = draw_device();
    run_valid(call, &device, 0xFF);
}

static void check_refusal(tfan_status status, const char *what) {
    expect(status.code != TFAN_OK && status.code != TFAN_RUNTIME, "a refusal", what);
    const char *end = memchr(status.why, '\0', sizeof status.why - 1);
    expect(end && end > status.why, "a reason that is not cut short", what);
}

static void refuse_what_any_call_must(api_call call, tfan_device device, size_t bytes) {
    const tfan_workspace room = scratch_of(bytes + 8, 0);
    prepare_buffers(0xFF);
    check_refusal(call.run(NULL, &device, room), "no params");
    check_refusal(call.run(call.params, NULL, room), "no device");
    if (call.query) check_refusal(call.query(call.params, &device, NULL), "no size");
    if (bytes > 0) {
        const tfan_workspace bad[] = {
            {room.data, bytes - 1}, {NULL, bytes}, {(char *)room.data + 8, bytes}};
        for (int i = 0; i < COUNT_OF(bad); i++)
            check_refusal(call.run(call.params, &device, bad[i]), "a bad workspace");
    }
    device.kind = NOT_AN_ENUM;
    check_refusal(call.run(call.params, &device, room), "a bad kind of device");
    EXPECT(outputs_are_untouched());
}

void expect_results(api_call call) {
    expect_success(call);
    remember_outputs();
    const tfan_device device = draw_device();
    const size_t bytes = run_valid(call, &device, 0x5A);
    const int faulty = output_that_differs_or_has_holes();
    if (faulty >= 0) (void)fprintf(stderr, "in the trial's buffer number %d\n", faulty);
    expect(faulty < 0, "each element is written, with the same bits twice, and no gap is", "");
    refuse_what_any_call_must(call, device, bytes);
}

/* A call that its query accepts gets the workspace it asks for, which is then not the reason. */
static tfan_status query_and_run(api_call call, bool runs) {
    const tfan_device device = draw_device();
    size_t bytes = 0;
    const tfan_status status =
        call.query ? call.query(call.params, &device, &bytes) : (tfan_status){0};
    expect(bytes <= INT64_MAX, "a workspace's size does not wrap", "");
    if (!runs) return status;
    const bool is_small = status.code == TFAN_OK && bytes < 1 << 26;
    const tfan_status result = call.run(call.params, &device, scratch_of(is_small ? bytes : 0, 0));
    expect(status.code == TFAN_OK || result.code == status.code, "a call agrees with its query",
           result.why);
    return result;
}

void expect_an_answer(api_call call, bool runs) {
    const tfan_status status = query_and_run(call, runs);
    if (status.code != TFAN_OK) check_refusal(status, status.why);
}

void expect_refusal(api_call call, const char *what) {
    check_refusal(query_and_run(call, true), what);
    expect(outputs_are_untouched(), "a refused call writes nothing", what);
}

/* Steps down to a path that this CPU can run. */
static void draw_cpu_path(void) {
    const char *names[] = {"portable", "avx2", "avx512", "avx512_bf16", "amx"};
    for (int64_t path = one_in(3) ? 0 : between(1, COUNT_OF(names) - 1); path >= 0; path--) {
        setenv("TURBOFAN_CPU_PATH", names[path], 1);
        if (tfan_softmax_fwd(&(tfan_softmax_fwd_params){0}, &(tfan_device){0}).code == TFAN_OK)
            return;
    }
}

int main(int count, char **arguments) {
    char name[64] = "";
    if (count == 5) (void)snprintf(name, sizeof name, "%s_trial", arguments[2]);
    void (*run)(void) = NULL;
    *(void **)&run = dlsym(dlopen(NULL, RTLD_NOW), name);
    if (!run) return (void)fputs("properties cpu|gpu TRIAL FIRST_SEED COUNT\n", stderr), 2;
    on_gpu = strcmp(arguments[1], "gpu") == 0;
    expect(!on_gpu || emulator_configure, "gpu is for the emulator's library", "");

    const long first = strtol(arguments[3], NULL, 10), end = first + strtol(arguments[4], NULL, 10);
    for (long seed = first; seed < end; seed++) {
        printf("%s %s %ld 1\n", arguments[1], arguments[2], seed);
        (void)fflush(stdout);
        seed_draws(seed);
        emulated.sms = (int)between(1, 8);
        emulated.capability = ONE_OF(int, 90, 90, 90, 80, 86);
        emulated.seed = seed;
        draw_cpu_path();
        reset_buffers();
        run();
    }
    reset_buffers();
    printf("%ld passed\n", end - first);
}
