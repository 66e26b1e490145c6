/* An empty kernel. Its attributes tell runtime_cuda.c whether this build has code for a GPU, and
 * for which one. */
#include "gpu/vendor.h"

static __global__ void probe() {}

EXTERN_C const void *const probe_kernel = (const void *)probe;
