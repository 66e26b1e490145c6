/* Dropout's decisions for a tile of weights. */
#pragma once

#include "attention_scores.h"

/* Philox's counters are laid over squares of this many queries and keys. */
enum { DROPOUT_BLOCK = 16 };

/* kept[i][j] = whether query i keeps key j. Returns the gain of a kept weight. */
float draw_kept(uint8_t kept[TILE][TILE], const tile_pair *pair);
