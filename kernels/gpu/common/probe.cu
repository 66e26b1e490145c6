#include "probe.h"
#include "vendor.h"

static __global__ void probe() {}

const void *const probe_kernel = (const void *)probe;
