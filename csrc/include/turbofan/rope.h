/* Rotary position embeddings. */
#ifndef TURBOFAN_ROPE_H
#define TURBOFAN_ROPE_H

#include "core.h"

#endif
