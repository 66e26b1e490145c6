/* The backward of two LayerNorms in one call, which no Python operator makes. */
#include <stdio.h>

#include "turbofan.h"

/* Each norm has four dense bf16 tensors: s, dy, dx and the weight's gradient. Then come the two
 * weights. */
tfan_code paired_backward(void *const tensors[10], int rows, const int cols[2], bool on_gpu,
                          void *scratch, size_t bytes) {
    const tfan_device device = {.kind = on_gpu ? TFAN_GPU : TFAN_CPU};
    tfan_norm_bwd_params p[2];
    for (size_t i = 0; i < 2; i++)
        p[i] = (tfan_norm_bwd_params){.norm = {.shape = {.rows = rows, .cols = cols[i]},
                                               .weight = {tensors[8 + i], TFAN_BF16},
                                               .eps = 1e-5f,
                                               .subtract_mean = true},
                                      .s = {tensors[4 * i], TFAN_BF16, {cols[i]}},
                                      .dy = {tensors[4 * i + 1], TFAN_BF16, {cols[i]}},
                                      .dx = {tensors[4 * i + 2], TFAN_BF16, {cols[i]}},
                                      .dweight = {tensors[4 * i + 3], TFAN_BF16}};
    const tfan_status status = tfan_norm_bwd(p, 2, &device, (tfan_workspace){scratch, bytes});
    if (status.code != TFAN_OK) puts(status.why);
    return status.code;
}
