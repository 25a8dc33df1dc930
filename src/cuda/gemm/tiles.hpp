#pragma once

// How the GPU lays out a tile of a quantised matrix.
//
// Its codes lie in slots of 16 bytes, which hold two words each of rows g and g + 8, in turn. Slot (g, t) has inputs 8t
// to 8t + 7: of both halves of the block in 4 bits, and of one half in 8 bits, where the other half's slots follow.
// The four slots of a g are shuffled, so that reading one t of every g meets no bank conflict.

#include "quant/format.hpp"

namespace shardwise::cuda {

SHARDWISE_SHARED constexpr int slot_of(int g, int t) { return 4 * g + (t ^ g >> 1); }

/// In words, from the tile's start.
SHARDWISE_SHARED constexpr int place_of_word(BlockFormat format, int row, int word) {
  const bool wide = format.bits == 8;
  const int slot = wide ? word / 8 * 32 + slot_of(row % 8, word % 8 / 2) : slot_of(row % 8, word % 4);
  return 4 * slot + 2 * (wide ? word % 2 : word / 4) + row / 8;
}

/// In scales, from the tile's first.
SHARDWISE_SHARED constexpr int place_of_scale(BlockFormat format, int row, int group) {
  return 2 * (row % 8 * format.groups() + group) + row / 8;
}

inline TileLayout tile_layout(WeightFormat format) { return {format, place_of_word, place_of_scale}; }

}  // namespace shardwise::cuda
