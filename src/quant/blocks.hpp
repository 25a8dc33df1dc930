#pragma once

// Quantised weights. A block holds 64 neighbouring inputs of one output: 32-bit words of codes, and then a bfloat16
// scale for each group. A weight is its code, in two's complement, times its group's scale.
//
// A word holds neighbouring inputs, the even ones in its low half and the odd ones in its high half, lowest bits first.
// So one shift and one mask give a pair of 16-bit values, which is what both kinds of processor multiply.

#include <cstddef>
#include <cstdint>

#include "core/rows.hpp"

namespace shardwise {

enum class Quantization : uint8_t { None, Int8, Int4 };

inline constexpr int kBlockInputs = 64;
inline constexpr int kTileBlocks = 16;  // Back ends store the blocks of this many outputs together.

/// The type of a stored element, where the model's is `dtype`.
SHARDWISE_SHARED constexpr DType stored_type(DType dtype, Quantization quantization) {
  if (quantization == Quantization::None) return dtype;
  return quantization == Quantization::Int8 ? DType::Int8Block : DType::Int4Block;
}

/// The elements that hold this many inputs.
SHARDWISE_SHARED constexpr int stored_width(int inputs, Quantization quantization) {
  return quantization == Quantization::None ? inputs : ceil_div(inputs, kBlockInputs);
}

struct BlockFormat {
  int bits;
  int group;  // Inputs that share a scale.

  SHARDWISE_SHARED constexpr int words() const { return kBlockInputs * bits / 32; }
  SHARDWISE_SHARED constexpr int groups() const { return kBlockInputs / group; }
  SHARDWISE_SHARED constexpr int bytes() const { return 4 * words() + 2 * groups(); }
  SHARDWISE_SHARED constexpr int tile_bytes() const { return kTileBlocks * bytes(); }
  SHARDWISE_SHARED constexpr int tile_scales() const { return kTileBlocks * 4 * words(); }  // Where they start.
};

SHARDWISE_SHARED constexpr BlockFormat format_of(DType block) {
  return block == DType::Int8Block ? BlockFormat{8, 64} : BlockFormat{4, 32};
}

static_assert(format_of(DType::Int8Block).bytes() == size_of(DType::Int8Block));
static_assert(format_of(DType::Int4Block).bytes() == size_of(DType::Int4Block));

/// Rounds kBlockInputs values to the nearest multiples of their groups' scales, which bfloat16 must hold exactly.
void encode_block(const float* values, const float* scales, DType type, std::byte* block);
void decode_block(const std::byte* block, DType type, float* values);

/// Where a back end keeps the words and scales of each row of a tile. A matrix is [outputs /
/// kTileBlocks][blocks][tile].
class TileLayout {
 public:
  /// Counts in words or in scales, from the tile's first.
  using Place = int (*)(BlockFormat format, int row, int index);

  TileLayout(DType type, Place word, Place scale);

  /// Writes whole rows of tiles.
  void pack(Rows blocks, std::byte* tiles) const;

  /// Reads rows from `first` on.
  void unpack(const std::byte* tiles, int first, Rows blocks) const;

 private:
  template <class Tiles, class Copy>
  void for_each_field(Tiles* tiles, int first, Rows blocks, Copy copy) const;

  BlockFormat format_;
  uint16_t words_[kTileBlocks][kBlockInputs / 4] = {};  // In bytes.
  uint16_t scales_[kTileBlocks][2] = {};
};

}  // namespace shardwise
