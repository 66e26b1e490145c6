/* Status, types and devices. */
#ifndef TURBOFAN_CORE_H
#define TURBOFAN_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define TFAN_API extern "C" __attribute__((visibility("default")))
#else
#define TFAN_API __attribute__((visibility("default")))
#endif

typedef enum {
    TFAN_OK,
    TFAN_INVALID,       /* a size, stride or value is wrong */
    TFAN_INVALID_DTYPE, /* an element type is wrong */
    TFAN_UNSUPPORTED,   /* a valid call for which this device or build has no kernel */
    TFAN_RUNTIME,       /* the GPU runtime refused */
} tfan_code;

typedef struct {
    tfan_code code;
    char why[252]; /* the argument, its value and what is allowed; set unless code is TFAN_OK */
} tfan_status;

typedef enum { TFAN_F32, TFAN_BF16, TFAN_F16 } tfan_dtype;

typedef enum { TFAN_CPU, TFAN_GPU } tfan_device_kind;

typedef void (*tfan_worker_fn)(int64_t first_worker, int64_t end_worker, void *job);

/* Where a call runs. All zeros is the CPU, on the calling thread. */
typedef struct {
    tfan_device_kind kind;

    int gpu;      /* ordinal; a call makes it current, unless one of its contexts is */
    void *stream; /* a cudaStream_t */

    /* Keeps a kernel from starting while the one ahead of it drains (programmatic dependent
     * launch). Results are the same either way. */
    bool serial_launches;

    int threads; /* how many workers a CPU kernel may use */
    /* Calls `work` on ranges that cover [0, workers) once, on any threads, and waits for them. */
    void (*run_workers)(int64_t workers, tfan_worker_fn work, void *job);
} tfan_device;

/* Scratch memory on the call's device, aligned to 16 bytes. Its contents do not matter. The
 * operator's `_workspace` function gives the size for the same params and device; it validates them
 * too, and looks at their pointers only to see which are set and how they are aligned. */
typedef struct {
    void *data;
    size_t bytes;
} tfan_workspace;

/* The GPU architectures in this build, such as "sm_80 sm_90a compute_90"; empty for none. */
TFAN_API const char *tfan_gpu_architectures(void);

#endif
