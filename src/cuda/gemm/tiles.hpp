#pragma once

// How the GPU lays out a tile of a quantised matrix.
//
// Its codes lie in slots of 16 bytes, which hold two words each of rows g and g + 8, in turn. In 8 bits, slot (g, t)
// has inputs 8t to 8t + 7 of one half of the block, and the other half's slots follow. In 4 bits it has a word for each
// half, with pair t of each 8 inputs: just what lane (g, t) gives to tensor cores.
// The four slots of a g are shuffled, so that reading one t of every g meets no bank conflict.

#include <cstring>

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

/// For 4 bits: transposes the pairs of each half's four words. That makes the GPU's words from a block's, and back.
inline void trade_pairs(BlockFormat format, std::byte* tiles, size_t count) {
  if (format.bits != 4) return;
  for (; count > 0; --count, tiles += format.tile_bytes()) {
    for (int g = 0; g < 8; ++g) {
      uint32_t slots[4][4];
      for (int t = 0; t < 4; ++t) std::memcpy(slots[t], tiles + sizeof(slots[t]) * slot_of(g, t), sizeof(slots[t]));
      const auto trade = [&](int low, int high, uint32_t mask) {
        for (int i = 0; i < 4; ++i) {
          const uint32_t changes = (slots[low][i] >> 4 * (high - low) ^ slots[high][i]) & mask;
          slots[low][i] ^= changes << 4 * (high - low);
          slots[high][i] ^= changes;
        }
      };
      trade(0, 2, 0x00ff00ff);
      trade(1, 3, 0x00ff00ff);
      trade(0, 1, 0x0f0f0f0f);
      trade(2, 3, 0x0f0f0f0f);
      for (int t = 0; t < 4; ++t) std::memcpy(tiles + sizeof(slots[t]) * slot_of(g, t), slots[t], sizeof(slots[t]));
    }
  }
}

/// As TileLayout::pack.
inline void pack_tiles(StoredRows blocks, std::byte* tiles) {
  TileLayout(blocks.dtype.format, place_of_word, place_of_scale).pack(blocks, tiles);
  trade_pairs(blocks_of(blocks.dtype.format), tiles, size_t{1} * blocks.count / kTileBlocks * blocks.width);
}

/// As TileLayout::unpack, but it spoils the tiles.
inline void unpack_tiles(std::byte* tiles, int first, StoredRows blocks) {
  trade_pairs(blocks_of(blocks.dtype.format), tiles,
              size_t{1} * ceil_div(first + blocks.count, kTileBlocks) * blocks.width);
  TileLayout(blocks.dtype.format, place_of_word, place_of_scale).unpack(tiles, first, blocks);
}

}  // namespace shardwise::cuda
