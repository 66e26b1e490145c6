/* The ring's schedule: which blocks a rank computes in each step, and which keys travel for them.
 */
#pragma once

#include "turbofan.h"

/* The params have been checked. */
tfan_usp_step ring_step(const tfan_usp_params *p, int number);
