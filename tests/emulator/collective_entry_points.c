/* The library's kernels over peer memory, on the emulated GPU. See entry_points.c. */
#include "turbofan.h"

__typeof__(tfan_reduce_norm) product_reduce_norm;
__typeof__(tfan_gather_norm) product_gather_norm;

static const tfan_device GPU = {.kind = TFAN_GPU};

tfan_status tfan_reduce_norm(const tfan_reduce_norm_params *p, const tfan_peers *peers,
                             const tfan_device *device) {
    return product_reduce_norm(p, peers, device ? &GPU : NULL);
}

tfan_status tfan_gather_norm(const tfan_gather_norm_params *p, const tfan_peers *peers,
                             const tfan_device *device) {
    return product_gather_norm(p, peers, device ? &GPU : NULL);
}
