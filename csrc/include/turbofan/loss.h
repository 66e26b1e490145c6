/* Cross-entropy. */
#ifndef TURBOFAN_LOSS_H
#define TURBOFAN_LOSS_H

#include "core.h"

#endif
