/* The optimiser. */
#ifndef TURBOFAN_OPTIM_H
#define TURBOFAN_OPTIM_H

#include "core.h"

#endif
