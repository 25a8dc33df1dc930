#pragma once

// How the GPU lays out a tile of a quantised matrix.
//
// Its codes lie in slots of 16 bytes, which hold two words each of rows g and g + 8, in turn. In 8 bits, slot (g, t)
// has inputs 8t to 8t + 7 of one half of the block, and the other half's slots follow. In 4 bits it has a word for each
// half, with pair t of each 8 inputs: just what lane (g, t) gives to tensor cores.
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

}  // namespace shardwise::cuda
