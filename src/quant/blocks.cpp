#include "quant/blocks.hpp"

#include <bit>
#include <cstring>

namespace shardwise {
namespace {

template <int kBits>
constexpr int shift_in_word(int input) {
  return input % 2 * 16 + input % (32 / kBits) / 2 * kBits;
}

template <BlockFormat kFormat>
void encode(const float* values, const float* scales, std::byte* block) {
  constexpr int kBits = kFormat.bits;
  constexpr int32_t kLimit = 1 << (kBits - 1);
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  uint32_t codes[kBlockInputs];
  for (int group = 0; group < kFormat.groups(); ++group) {
    const float divisor = scales[group] != 0 ? scales[group] : 1;
    for (int i = group * kFormat.group; i < (group + 1) * kFormat.group; ++i) {
      const auto nearest = static_cast<int16_t>(std::bit_cast<uint32_t>(values[i] / divisor + kRounder));
      codes[i] = min_of<int16_t>(max_of<int16_t>(nearest, -kLimit), kLimit - 1);
    }
  }
  uint32_t words[kFormat.words()] = {};
  for (int word = 0; word < kFormat.words(); ++word) {
#pragma GCC unroll 8
    for (int i = 0; i < 32 / kBits; ++i)
      words[word] |= codes[word * 32 / kBits + i] % (1U << kBits) << shift_in_word<kBits>(i);
  }
  std::memcpy(block, words, sizeof(words));
  convert(scales, DType::Float32, block + sizeof(words), DType::BFloat16, kFormat.groups());
}

template <BlockFormat kFormat>
void decode(const std::byte* block, float* values) {
  constexpr int kBits = kFormat.bits;
  uint32_t words[kFormat.words()];
  float scales[kFormat.groups()];
  std::memcpy(words, block, sizeof(words));
  convert(block + sizeof(words), DType::BFloat16, scales, DType::Float32, kFormat.groups());
  for (int i = 0; i < kBlockInputs; ++i) {
    const auto on_top = static_cast<int32_t>(words[i * kBits / 32] << (32 - kBits - shift_in_word<kBits>(i)));
    values[i] = static_cast<float>(on_top >> (32 - kBits)) * scales[i / kFormat.group];
  }
}

}  // namespace

void encode_block(const float* values, const float* scales, DType type, std::byte* block) {
  if (type == DType::Int8Block) return encode<format_of(DType::Int8Block)>(values, scales, block);
  encode<format_of(DType::Int4Block)>(values, scales, block);
}

void decode_block(const std::byte* block, DType type, float* values) {
  if (type == DType::Int8Block) return decode<format_of(DType::Int8Block)>(block, values);
  decode<format_of(DType::Int4Block)>(block, values);
}

TileLayout::TileLayout(DType type, Place word, Place scale) : format_(format_of(type)) {
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int i = 0; i < format_.words(); ++i) words_[row][i] = 4 * word(format_, row, i);
    for (int i = 0; i < format_.groups(); ++i) scales_[row][i] = format_.tile_scales() + 2 * scale(format_, row, i);
  }
}

template <class Tiles, class Copy>
void TileLayout::for_each_field(Tiles* tiles, int first, Rows blocks, Copy copy) const {
  const int words = format_.words();
  const int groups = format_.groups();
  const ptrdiff_t tile_bytes = format_.tile_bytes();
  for (int row = first; row < first + blocks.count; ++row) {
    Tiles* tile = tiles + row / kTileBlocks * tile_bytes * blocks.width;
    std::byte* field = blocks.at(row - first, 0);
    for (int block = 0; block < blocks.width; ++block, tile += tile_bytes) {
      for (int i = 0; i < words; ++i, field += 4) copy(tile + words_[row % kTileBlocks][i], field, 4);
      for (int i = 0; i < groups; ++i, field += 2) copy(tile + scales_[row % kTileBlocks][i], field, 2);
    }
  }
}

void TileLayout::pack(Rows blocks, std::byte* tiles) const {
  for_each_field(tiles, 0, blocks,
                 [](std::byte* to, const std::byte* from, int bytes) { std::memcpy(to, from, bytes); });
}

void TileLayout::unpack(const std::byte* tiles, int first, Rows blocks) const {
  for_each_field(tiles, first, blocks,
                 [](const std::byte* from, std::byte* to, int bytes) { std::memcpy(to, from, bytes); });
}

}  // namespace shardwise
