/* What makes a call to attention valid. Messages use the names of the Python arguments. */
#pragma once

#include "core/status.h"

/* These read nothing through the params' pointers. */
tfan_status check_attn_fwd(const tfan_attn_params *p, const tfan_device *device);
tfan_status check_attn_bwd(const tfan_attn_bwd_params *p, const tfan_device *device);
tfan_status check_attn_dropout_mask(const tfan_attn_params *p, const uint8_t *keep,
                                    const tfan_device *device);
tfan_status check_attn_round_fp8(const tfan_attn_params *p, const tfan_attn_tensor rounded[3],
                                 const tfan_device *device);

/* Parts of those: all but the forward's tensors; one tensor, which has so many rows; one size; the
 * shape of the scores and whether it is packed; and the window. */
tfan_status check_attn_options(const tfan_attn_params *p, const tfan_device *device);
tfan_status check_attn_tensor(const char *name, const tfan_attn_tensor *tensor, int64_t rows,
                              const tfan_device *device);
tfan_status check_attn_size(const char *name, int64_t size, int64_t least, int64_t most);
tfan_status check_attn_score_shape(const tfan_attn_params *p);
tfan_status check_attn_reaches(int64_t left, int64_t right);

/* Reads the offsets and lengths, which must be in host memory. It follows one of the above. */
tfan_status check_attn_sequences(const tfan_attn_params *p);
