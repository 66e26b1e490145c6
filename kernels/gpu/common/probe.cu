#include "gpu/vendor.h"
#include "probe.h"

static __global__ void probe() {}

const void *const probe_kernel = (const void *)probe;
