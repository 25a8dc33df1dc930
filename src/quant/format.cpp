#include "quant/format.hpp"

#include <bit>
#include <cstring>

#include "core/errors.hpp"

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

const char* name_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::Dense:
      return "dense";
    case WeightFormat::Int8:
      return "int8";
    case WeightFormat::Int4:
      return "int4";
  }
  __builtin_unreachable();
}

Rows as_numbers(StoredRows rows) {
  if (rows.dtype.is_block()) fail(ErrorKind::State, name_of(rows.dtype.format), " blocks were taken for numbers");
  return {rows.data, rows.dtype.number, rows.count, rows.width, rows.stride};
}

void convert(const void* from, StoredType from_type, void* to, StoredType to_type, size_t count) {
  if (!from_type.is_block() && !to_type.is_block()) return convert(from, from_type.number, to, to_type.number, count);
  if (from_type != to_type)
    fail(ErrorKind::State, name_of(from_type.format), " weights were read as ", name_of(to_type.format));
  std::memcpy(to, from, count * size_of(to_type));
}

void encode_block(const float* values, const float* scales, WeightFormat format, std::byte* block) {
  switch (format) {
    case WeightFormat::Dense:
      fail(ErrorKind::State, "dense weights were taken for blocks");
    case WeightFormat::Int8:
      return encode<kInt8Blocks>(values, scales, block);
    case WeightFormat::Int4:
      return encode<kInt4Blocks>(values, scales, block);
  }
}

void decode_block(const std::byte* block, WeightFormat format, float* values) {
  switch (format) {
    case WeightFormat::Dense:
      fail(ErrorKind::State, "dense weights were taken for blocks");
    case WeightFormat::Int8:
      return decode<kInt8Blocks>(block, values);
    case WeightFormat::Int4:
      return decode<kInt4Blocks>(block, values);
  }
}

TileLayout::TileLayout(WeightFormat format, Place word, Place scale) : format_(blocks_of(format)) {
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int i = 0; i < format_.words(); ++i) words_[row][i] = 4 * word(format_, row, i);
    for (int i = 0; i < format_.groups(); ++i) scales_[row][i] = format_.tile_scales() + 2 * scale(format_, row, i);
  }
}

template <class Tiles, class Copy>
void TileLayout::for_each_field(Tiles* tiles, int first, StoredRows blocks, Copy copy) const {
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

void TileLayout::pack(StoredRows blocks, std::byte* tiles) const {
  for_each_field(tiles, 0, blocks,
                 [](std::byte* to, const std::byte* from, int bytes) { std::memcpy(to, from, bytes); });
}

void TileLayout::unpack(const std::byte* tiles, int first, StoredRows blocks) const {
  for_each_field(tiles, first, blocks,
                 [](const std::byte* from, std::byte* to, int bytes) { std::memcpy(to, from, bytes); });
}

}  // namespace shardwise
