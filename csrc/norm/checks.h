/* The checks of one norm. `first` is the first of its call, which may be itself. */
#pragma once

#include "turbofan/norm.h"

tfan_status check_norm_fwd(const tfan_norm_fwd_params *p, const tfan_norm_fwd_params *first);
tfan_status check_norm_bwd(const tfan_norm_bwd_params *p, const tfan_norm_bwd_params *first);
