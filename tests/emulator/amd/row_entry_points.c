/* The library's norms and softmax, on the emulated GPU. See entry_points.c. */
#include <string.h>

#include "turbofan.h"

__typeof__(tfan_norm_fwd) product_norm_fwd;
__typeof__(tfan_norm_bwd_workspace) product_norm_bwd_workspace;
__typeof__(tfan_norm_bwd) product_norm_bwd;
__typeof__(tfan_softmax_fwd) product_softmax_fwd;
__typeof__(tfan_softmax_bwd) product_softmax_bwd;

static const tfan_device GPU = {.kind = TFAN_GPU};

tfan_status tfan_norm_fwd(const tfan_norm_fwd_params *p, int count, const tfan_device *device) {
    return product_norm_fwd(p, count, device ? &GPU : NULL);
}

tfan_status tfan_norm_bwd_workspace(const tfan_norm_bwd_params *p, int count,
                                    const tfan_device *device, size_t *bytes) {
    return product_norm_bwd_workspace(p, count, device ? &GPU : NULL, bytes);
}

tfan_status tfan_norm_bwd(const tfan_norm_bwd_params *p, int count, const tfan_device *device,
                          tfan_workspace workspace) {
    if (workspace.data) memset(workspace.data, 0xFF, workspace.bytes);
    return product_norm_bwd(p, count, device ? &GPU : NULL, workspace);
}

tfan_status tfan_softmax_fwd(const tfan_softmax_fwd_params *p, const tfan_device *device) {
    return product_softmax_fwd(p, device ? &GPU : NULL);
}

tfan_status tfan_softmax_bwd(const tfan_softmax_bwd_params *p, const tfan_device *device) {
    return product_softmax_bwd(p, device ? &GPU : NULL);
}
