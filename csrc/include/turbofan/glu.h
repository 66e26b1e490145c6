/* Gated linear units. */
#ifndef TURBOFAN_GLU_H
#define TURBOFAN_GLU_H

#include "core.h"

#endif
