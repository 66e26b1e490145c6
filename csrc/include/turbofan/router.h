#ifndef TURBOFAN_ROUTER_H
#define TURBOFAN_ROUTER_H

#include "groups.h"

#endif
