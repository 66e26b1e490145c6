/* An empty kernel. Its attributes say whether this build has code for a GPU, and for which one. */
#pragma once

#include "shared/common.h"

EXTERN_C const void *const probe_kernel;
