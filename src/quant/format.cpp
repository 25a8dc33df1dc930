#include "quant/format.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/errors.hpp"

namespace shardwise {
namespace {

constexpr int shift_in_word(int bits, int input) { return input % 2 * 16 + input % (32 / bits) / 2 * bits; }

int signed_low_bits(uint32_t word, int bits) { return static_cast<int32_t>(word << (32 - bits)) >> (32 - bits); }

/// A float with a sign, subnormals, and neither infinity nor NaN.
float small_float(uint32_t code, int exponent_bits, int mantissa_bits) {
  const int exponent = static_cast<int>(code >> mantissa_bits) % (1 << exponent_bits);
  const uint32_t mantissa = code % (1U << mantissa_bits) + (exponent > 0 ? 1U << mantissa_bits : 0);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const float size = std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
  return (code >> (exponent_bits + mantissa_bits)) % 2 == 1 ? -size : size;
}

float block_scale(BlockFormat format, const std::byte* scales, ptrdiff_t group) {
  float scale = 1;
  switch (format.scale) {
    case BlockScale::None:
      break;
    case BlockScale::BFloat16:
      convert(scales + 2 * group, DType::BFloat16, &scale, DType::Float32, 1);
      break;
    case BlockScale::E4M3:
      return small_float(static_cast<uint32_t>(scales[group]), 4, 3);
    case BlockScale::E8M0:
      return std::ldexp(1.0F, static_cast<int>(scales[group]) - 127);
  }
  return scale;
}

template <int kBits>
void pack_words(const auto* codes, std::byte* block) {
  constexpr int kWords = BlockFormat{.bits = kBits}.words();
  uint32_t words[kWords] = {};
  for (int word = 0; word < kWords; ++word) {
#pragma GCC unroll 8
    for (int i = 0; i < 32 / kBits; ++i)
      words[word] |= codes[word * 32 / kBits + i] % (1U << kBits) << shift_in_word(kBits, i);
  }
  std::memcpy(block, words, sizeof(words));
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
  pack_words<kBits>(codes, block);
  convert(scales, DType::Float32, block + sizeof(uint32_t) * kFormat.words(), DType::BFloat16, kFormat.groups());
}

template <BlockFormat kFormat>
void decode(const std::byte* block, const float* group_scales, float* values) {
  constexpr int kBits = kFormat.bits;
  constexpr int kRun = std::min(kFormat.group, kLeastGroup);
  uint32_t words[kFormat.words()];
  std::memcpy(words, block, sizeof(words));
  for (int first = 0; first < kBlockInputs; first += kRun) {
    const float own = block_scale(kFormat, block + sizeof(words), first / kFormat.group);
    const auto entry = std::bit_cast<uint32_t>(kFormat.has_group_scales ? group_scales[first / kLeastGroup] : 1.0F);
    const auto zero = static_cast<float>(kFormat.has_zeros ? signed_low_bits(entry, kBits) : 0);
    const auto scale = std::bit_cast<float>(kFormat.has_zeros ? entry >> kBits << kBits : entry);
    for (int i = first; i < first + kRun; ++i)
      values[i] = (code_value(kFormat, words[i * kBits / 32] >> shift_in_word(kBits, i)) - zero) * own * scale;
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
    case WeightFormat::Fp8:
      return "fp8";
    case WeightFormat::AffineInt8:
      return "affine_int8";
    case WeightFormat::AffineInt4:
      return "affine_int4";
    case WeightFormat::Nvfp4:
      return "nvfp4";
    case WeightFormat::Mxfp4:
      return "mxfp4";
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

void fail_as_dense() { fail(ErrorKind::State, "dense weights were taken for blocks"); }

bool MatrixFormat::is_valid() const {
  if (fp8_inputs && codes != WeightFormat::Fp8) return false;
  if (group == 0) return true;
  return has_group_scales(codes) && codes != WeightFormat::Nvfp4 &&
         group >= (codes == WeightFormat::Fp8 ? kBlockInputs : kLeastGroup) &&
         std::has_single_bit(static_cast<unsigned>(group));
}

Range MatrixFormat::groups_of(Range blocks) const {
  if (blocks.size() <= 0) return {};
  return group == 0 ? Range{0, 1}
                    : Range{blocks.begin * kBlockInputs / group, ceil_div(blocks.end * kBlockInputs, group)};
}

void encode_block(const float* values, const float* scales, WeightFormat format, std::byte* block) {
  if (format == WeightFormat::Int8) return encode<kInt8Blocks>(values, scales, block);
  if (format == WeightFormat::Int4) return encode<kInt4Blocks>(values, scales, block);
  fail(ErrorKind::State, name_of(format), " weights were taken for integers with scales of their own");
}

void pack_codes(const uint8_t* codes, int bits, std::byte* block) {
  bits == 8 ? pack_words<8>(codes, block) : pack_words<4>(codes, block);
}

float code_value(BlockFormat format, uint32_t code) {
  switch (format.code) {
    case Code::Integer:
      return static_cast<float>(signed_low_bits(code, format.bits));
    case Code::E4M3:
      return small_float(code, 4, 3);
    case Code::E2M1:
      return small_float(code, 2, 1);
  }
  __builtin_unreachable();
}

void decode_block(const std::byte* block, WeightFormat format, const float* group_scales, float* values) {
  with_quantized_format(format,
                        [&]<WeightFormat kFormat>() { decode<blocks_of(kFormat)>(block, group_scales, values); });
}

}  // namespace shardwise
