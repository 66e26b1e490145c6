/* Turbofan's C API: fused transformer operators for the CPU and for GPUs.
 *
 * Every call takes a params struct and a device, and returns a status. Zero-initialise the structs:
 * fields are only ever added, and zero means off. Strides count elements. The library allocates
 * nothing and never waits for a GPU, so its calls can be captured in a graph. Outputs may not
 * overlap inputs or each other unless their field says so. */
#ifndef TURBOFAN_H
#define TURBOFAN_H

#include "turbofan/attention.h"
#include "turbofan/collective.h"
#include "turbofan/core.h"
#include "turbofan/gemm.h"
#include "turbofan/glu.h"
#include "turbofan/groups.h"
#include "turbofan/kvcache.h"
#include "turbofan/loss.h"
#include "turbofan/norm.h"
#include "turbofan/optim.h"
#include "turbofan/permute.h"
#include "turbofan/quantize.h"
#include "turbofan/rope.h"
#include "turbofan/router.h"
#include "turbofan/rows.h"
#include "turbofan/softmax.h"
#include "turbofan/usp.h"

#endif
