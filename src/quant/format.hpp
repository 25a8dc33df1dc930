#pragma once

// The number formats of weights. Each matrix has its own.
//
// Quantised weights lie in blocks. A block holds 64 neighbouring inputs of one output: 32-bit words of codes, and then
// a bfloat16 scale for each group. A weight is its code, in two's complement, times its group's scale.
//
// A word holds neighbouring inputs, the even ones in its low half and the odd ones in its high half, lowest bits first.
// So one shift and one mask give a pair of 16-bit values, which is what both kinds of processor multiply.

#include <cstddef>
#include <cstdint>

#include "core/rows.hpp"

namespace shardwise {

enum class WeightFormat : uint8_t {
  Dense,  // Numbers of the model's type.
  Int8,
  Int4,
};

const char* name_of(WeightFormat format);

inline constexpr int kBlockInputs = 64;
inline constexpr int kTileBlocks = 16;  // Back ends store the blocks of this many outputs together.

struct BlockFormat {
  int bits;
  int group;  // Inputs that share a scale.

  SHARDWISE_SHARED constexpr int words() const { return kBlockInputs * bits / 32; }
  SHARDWISE_SHARED constexpr int groups() const { return kBlockInputs / group; }
  SHARDWISE_SHARED constexpr int bytes() const { return 4 * words() + 2 * groups(); }
  SHARDWISE_SHARED constexpr int tile_bytes() const { return kTileBlocks * bytes(); }
  SHARDWISE_SHARED constexpr int tile_scales() const { return kTileBlocks * 4 * words(); }  // Where they start.
};

inline constexpr BlockFormat kInt8Blocks{.bits = 8, .group = 64};
inline constexpr BlockFormat kInt4Blocks{.bits = 4, .group = 32};
inline constexpr int kMaxBlockBytes = kInt8Blocks.bytes();

/// For a quantised format.
SHARDWISE_SHARED constexpr BlockFormat blocks_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::Int8:
      return kInt8Blocks;
    case WeightFormat::Int4:
      return kInt4Blocks;
    case WeightFormat::Dense:
      break;
  }
  __builtin_unreachable();
}

inline bool is_narrower(WeightFormat one, WeightFormat other) {
  return one != WeightFormat::Dense && (other == WeightFormat::Dense || blocks_of(one).bits < blocks_of(other).bits);
}

/// The stored elements that hold this many inputs.
SHARDWISE_SHARED constexpr int stored_width(int inputs, WeightFormat format) {
  return format == WeightFormat::Dense ? inputs : ceil_div(inputs, kBlockInputs);
}

/// An element of a matrix as it is stored: a number of type `number`, or a block.
struct StoredType {
  DType number;
  WeightFormat format;

  SHARDWISE_SHARED constexpr StoredType(DType number = DType::Float32, WeightFormat format = WeightFormat::Dense)
      : number(number), format(format) {}

  SHARDWISE_SHARED constexpr bool is_block() const { return format != WeightFormat::Dense; }
  constexpr bool operator==(const StoredType& other) const {
    return format == other.format && (is_block() || number == other.number);
  }
};

SHARDWISE_SHARED constexpr size_t size_of(StoredType type) {
  return type.is_block() ? blocks_of(type.format).bytes() : size_of(type.number);
}

using StoredRows = RowsOf<StoredType>;

inline StoredRows block_rows(void* data, WeightFormat format, int count, int blocks) {
  return dense_rows(data, StoredType(DType::Float32, format), count, blocks);
}

/// Throws if they are blocks.
Rows as_numbers(StoredRows rows);

/// Converts numbers, and copies blocks to their own format. Throws for anything else.
void convert(const void* from, StoredType from_type, void* to, StoredType to_type, size_t count);

/// Rounds kBlockInputs values to the nearest multiples of their groups' scales, which bfloat16 must hold exactly.
void encode_block(const float* values, const float* scales, WeightFormat format, std::byte* block);

/// The plain decoder, which is the reference for every kernel.
void decode_block(const std::byte* block, WeightFormat format, float* values);

/// Where a back end keeps the words and scales of each row of a tile.
/// A matrix is [outputs / kTileBlocks][blocks][tile].
class TileLayout {
 public:
  /// Counts in words or in scales, from the tile's first.
  using Place = int (*)(BlockFormat format, int row, int index);

  TileLayout(WeightFormat format, Place word, Place scale);

  /// Writes whole rows of tiles.
  void pack(StoredRows blocks, std::byte* tiles) const;

  /// Reads rows from `first` on.
  void unpack(const std::byte* tiles, int first, StoredRows blocks) const;

 private:
  template <class Tiles, class Copy>
  void for_each_field(Tiles* tiles, int first, StoredRows blocks, Copy copy) const;

  BlockFormat format_;
  uint16_t words_[kTileBlocks][kBlockInputs / 4] = {};  // In bytes.
  uint16_t scales_[kTileBlocks][2] = {};
};

}  // namespace shardwise
