#pragma once

// The host's side of tiles.hpp.

#include "cuda/gemm/tiles.hpp"
#include "quant/four_words.hpp"

namespace shardwise::cuda {

/// For 4 bits: transposes the pairs of each half's four words. That makes the GPU's words from a block's, and back.
inline void trade_pairs(BlockFormat format, std::byte* tiles, size_t count) {
  if (format.bits != 4) return;
  for (; count > 0; --count, tiles += format.tile_bytes()) {
    for (int g = 0; g < 8; ++g) {
      const auto slot = [&](int t) { return tiles + sizeof(FourWords) * slot_of(g, t); };
      FourWords words[] = {load_four(slot(0)), load_four(slot(1)), load_four(slot(2)), load_four(slot(3))};
      const auto trade = [&](int low, int high, uint32_t mask) {
        const FourWords changes = (words[low] >> 4 * (high - low) ^ words[high]) & mask;
        words[low] ^= changes << 4 * (high - low);
        words[high] ^= changes;
      };
      trade(0, 2, 0x00ff00ff);
      trade(1, 3, 0x00ff00ff);
      trade(0, 1, 0x0f0f0f0f);
      trade(2, 3, 0x0f0f0f0f);
      for (int t = 0; t < 4; ++t) store_four(slot(t), words[t]);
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
