/* The library's attention functions. They send 16-bit calls to the emulated GPU, whose memory is
 * the CPU's. The build renames the product's own from tfan_* to product_*. */
#include <string.h>

#include "turbofan.h"

__typeof__(tfan_attn_layout_ok) product_attn_layout_ok;
__typeof__(tfan_attn_padded_dim) product_attn_padded_dim;
__typeof__(tfan_attn_dropout_mask) product_attn_dropout_mask;
__typeof__(tfan_attn_round_fp8) product_attn_round_fp8;
__typeof__(tfan_attn_fwd_workspace) product_attn_fwd_workspace;
__typeof__(tfan_attn_fwd) product_attn_fwd;
__typeof__(tfan_attn_bwd_workspace) product_attn_bwd_workspace;
__typeof__(tfan_attn_bwd) product_attn_bwd;
__typeof__(tfan_attn_merge) product_attn_merge;
__typeof__(tfan_usp_describe) product_usp_describe;
__typeof__(tfan_usp_order) product_usp_order;

static const tfan_device GPU = {.kind = TFAN_GPU};

static const tfan_device *device_for(const tfan_attn_params *p, const tfan_device *device) {
    return p && device && p->dtype != TFAN_F32 ? &GPU : device;
}

/* NaNs, so that scratch which is read before it is written shows. */
static tfan_workspace poisoned(tfan_workspace workspace) {
    if (workspace.data) memset(workspace.data, 0xFF, workspace.bytes);
    return workspace;
}

/* These three are not told the dtype. The CPU kernels take all that the GPU's do. */
bool tfan_attn_layout_ok(const tfan_attn_tensor *tensor, const tfan_device *device) {
    return product_attn_layout_ok(tensor, device ? &GPU : NULL);
}

int64_t tfan_attn_padded_dim(int64_t dim, const tfan_device *device) {
    return product_attn_padded_dim(dim, device ? &GPU : NULL);
}

tfan_status tfan_attn_dropout_mask(const tfan_attn_params *p, uint8_t *keep,
                                   const tfan_device *device) {
    return product_attn_dropout_mask(p, keep, device ? &GPU : NULL);
}

/* The GPU rounds every dtype. */
tfan_status tfan_attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                const tfan_device *device) {
    return product_attn_round_fp8(p, rounded, device ? &GPU : NULL);
}

tfan_status tfan_attn_fwd_workspace(const tfan_attn_params *p, const tfan_device *device,
                                    size_t *bytes) {
    return product_attn_fwd_workspace(p, device_for(p, device), bytes);
}

tfan_status tfan_attn_fwd(const tfan_attn_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return product_attn_fwd(p, device_for(p, device), poisoned(workspace));
}

tfan_status tfan_attn_bwd_workspace(const tfan_attn_bwd_params *p, const tfan_device *device,
                                    size_t *bytes) {
    return product_attn_bwd_workspace(p, device_for(p ? &p->fwd : NULL, device), bytes);
}

tfan_status tfan_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return product_attn_bwd(p, device_for(p ? &p->fwd : NULL, device), poisoned(workspace));
}

/* The kernels around a ring's blocks take every dtype. */
tfan_status tfan_attn_merge(const tfan_attn_merge_params *p, const tfan_device *device) {
    return product_attn_merge(p, device ? &GPU : NULL);
}

tfan_status tfan_usp_describe(const tfan_usp_params *p, const tfan_usp_block *block,
                              const tfan_usp_tables *tables, const tfan_device *device) {
    return product_usp_describe(p, block, tables, device ? &GPU : NULL);
}

tfan_status tfan_usp_order(const tfan_usp_params *p, bool of_keys, int32_t *order,
                           const tfan_device *device) {
    return product_usp_order(p, of_keys, order, device ? &GPU : NULL);
}
