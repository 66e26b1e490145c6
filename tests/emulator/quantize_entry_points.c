/* The library's quantisers, which send every call to the emulated GPU. See entry_points.c. */
#include "turbofan.h"

__typeof__(tfan_quantize) product_quantize;
__typeof__(tfan_dequantize) product_dequantize;
__typeof__(tfan_amax_predict) product_amax_predict;
__typeof__(tfan_amax_record) product_amax_record;

static const tfan_device GPU = {.kind = TFAN_GPU};

tfan_status tfan_quantize(const tfan_quantize_params *p, const tfan_device *device,
                          tfan_workspace workspace) {
    return product_quantize(p, device ? &GPU : NULL, workspace);
}

tfan_status tfan_dequantize(const tfan_dequantize_params *p, const tfan_device *device) {
    return product_dequantize(p, device ? &GPU : NULL);
}

tfan_status tfan_amax_predict(const tfan_amax_predict_params *p, const tfan_device *device) {
    return product_amax_predict(p, device ? &GPU : NULL);
}

tfan_status tfan_amax_record(const tfan_amax_record_params *p, const tfan_device *device) {
    return product_amax_record(p, device ? &GPU : NULL);
}
