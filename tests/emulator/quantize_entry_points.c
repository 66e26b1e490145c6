/* The library's quantisers, which send every call to the emulated GPU. See entry_points.c. */
#include "turbofan.h"

__typeof__(tfan_quantize) product_quantize;
__typeof__(tfan_dequantize) product_dequantize;

static const tfan_device GPU = {.kind = TFAN_GPU};

tfan_status tfan_quantize(const tfan_quantize_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return product_quantize(p, device ? &GPU : NULL, workspace);
}

tfan_status tfan_dequantize(const tfan_dequantize_params *p, const tfan_device *device) {
    return product_dequantize(p, device ? &GPU : NULL);
}
