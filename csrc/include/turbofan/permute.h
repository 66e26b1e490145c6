#ifndef TURBOFAN_PERMUTE_H
#define TURBOFAN_PERMUTE_H

#include "groups.h"

#endif
