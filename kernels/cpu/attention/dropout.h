/* Dropout's decisions for a tile of weights. */
#pragma once

#include "tiles.h"

/* kept[key][query], a tile, gets all ones where the query keeps the key, else 0. */
void draw_kept(uint32_t *kept, const tile_pair *pair);

/* The gain of a kept weight: 1 without dropout. */
float dropout_gain(const tfan_attn_params *p);
