// The plain decoder is the reference of every product, so here it meets tables and bytes that are written out.

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>

#include "quant/format.hpp"

namespace shardwise::op_tests {
namespace {

constexpr float kE2M1Values[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/// By exponent: the first value, and the step to the next.
constexpr float kE4M3Binades[16][2] = {{0, 0.001953125F},
                                       {0.015625F, 0.001953125F},
                                       {0.03125F, 0.00390625F},
                                       {0.0625F, 0.0078125F},
                                       {0.125F, 0.015625F},
                                       {0.25F, 0.03125F},
                                       {0.5F, 0.0625F},
                                       {1, 0.125F},
                                       {2, 0.25F},
                                       {4, 0.5F},
                                       {8, 1},
                                       {16, 2},
                                       {32, 4},
                                       {64, 8},
                                       {128, 16},
                                       {256, 32}};

float listed_e4m3(int code) {
  const float* binade = kE4M3Binades[code / 8 % 16];
  return (binade[0] + binade[1] * static_cast<float>(code % 8)) * (code < 128 ? 1.0F : -1.0F);
}

float listed_value(BlockFormat format, int code) {
  switch (format.code) {
    case Code::Integer:
      return static_cast<float>(code < 1 << (format.bits - 1) ? code : code - (1 << format.bits));
    case Code::E4M3:
      return listed_e4m3(code);
    case Code::E2M1:
      return kE2M1Values[code];
  }
  __builtin_unreachable();
}

/// A block whose input i has the code `first + i`, or 0 in the place of a NaN.
struct CountingBlock {
  WeightFormat format;
  std::array<uint8_t, kBlockInputs> codes{};
  std::array<std::byte, kMaxBlockBytes> bytes{};

  CountingBlock(WeightFormat format, int first) : format(format) {
    constexpr int kByteOfInput[] = {0, 2, 1, 3};
    constexpr int kNibbleOfInput[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const int bits = blocks_of(format).bits;
    for (int i = 0; i < kBlockInputs; ++i) {
      codes[i] = (first + i) % (1 << bits);
      if (format == WeightFormat::Fp8 && codes[i] % 128 == 127) codes[i] = 0;
      const int nibble = bits == 8 ? 2 * (i / 4 * 4 + kByteOfInput[i % 4]) : i / 8 * 8 + kNibbleOfInput[i % 8];
      bytes[nibble / 2] |= static_cast<std::byte>(codes[i] << (nibble % 2 * 4));
    }
  }

  void set_scale_bytes(std::initializer_list<int> scales) {
    int at = blocks_of(format).bits * kBlockInputs / 8;
    for (const int scale : scales) bytes[at++] = static_cast<std::byte>(scale);
  }

  /// `weight` takes an input and its code's value.
  void expect(std::array<float, 2> group_scales, const auto& weight) const {
    float values[kBlockInputs];
    decode_block(bytes.data(), format, group_scales.data(), values);
    for (int i = 0; i < kBlockInputs; ++i) {
      ASSERT_EQ(values[i], weight(i, listed_value(blocks_of(format), codes[i])))
          << name_of(format) << ", input " << i << ", code " << int{codes[i]};
    }
  }
};

TEST(Decoder, EveryCodeHasItsListedValueAndPlace) {
  EXPECT_EQ(listed_e4m3(0x7e), 448);
  for (const WeightFormat format : kWeightFormats) {
    for (int first = 0; format != WeightFormat::Dense && first < 1 << blocks_of(format).bits; ++first) {
      const BlockFormat blocks = blocks_of(format);
      const CountingBlock block(format, first);
      EXPECT_EQ(std::bit_cast<uint32_t>(code_value(blocks, block.codes[0])),
                std::bit_cast<uint32_t>(listed_value(blocks, block.codes[0])));
      std::array<std::byte, kMaxBlockBytes> packed{};
      pack_codes(block.codes.data(), blocks.bits, packed.data());
      EXPECT_EQ(packed, block.bytes) << name_of(format);
    }
  }
}

TEST(Decoder, EightBitCodesTakeTheirScales) {
  for (int first = 0; first < 256; ++first) {
    CountingBlock(WeightFormat::Fp8, first).expect({0.3F, -7}, [](int i, float code) {
      return code * (i < 32 ? 0.3F : -7);
    });
    CountingBlock int8(WeightFormat::Int8, first);
    int8.set_scale_bytes({0x40, 0xbf});
    int8.expect({NAN, NAN}, [](int, float code) { return code * -0.75F; });
  }
}

TEST(Decoder, FourBitCodesTakeEveryBlockScale) {
  CountingBlock int4(WeightFormat::Int4, 3);
  int4.set_scale_bytes({0x40, 0xbf, 0x20, 0x41});
  int4.expect({NAN, NAN}, [](int i, float code) { return code * (i < 32 ? -0.75F : 10); });
  for (int scale = 0; scale < 127; ++scale) {
    CountingBlock block(WeightFormat::Nvfp4, scale);
    block.set_scale_bytes({scale, (scale + 9) % 127, (scale + 18) % 127, (scale + 27) % 127});
    block.expect({0.3F, 0.3F},
                 [&](int i, float code) { return code * listed_e4m3((scale + i / 16 * 9) % 127) * 0.3F; });
  }
  float power = 0x1p-127F;
  for (int scale = 0; scale < 255; ++scale, power *= 2) {
    CountingBlock block(WeightFormat::Mxfp4, scale);
    block.set_scale_bytes({scale, 128});
    block.expect({NAN, NAN}, [&](int i, float code) { return code * (i < 32 ? power : 2); });
  }
}

TEST(Decoder, EveryZeroPointLeavesASixteenBitScaleAsItIs) {
  constexpr float kScales[] = {0x1.ffcp-7F, -0x1.02p3F};
  for (const WeightFormat format : {WeightFormat::AffineInt8, WeightFormat::AffineInt4}) {
    const int bits = blocks_of(format).bits;
    for (int zero = -(1 << (bits - 1)); zero < 1 << (bits - 1); ++zero) {
      const int zeros[] = {zero, -1 - zero};
      for (int first = 0; first < 1 << bits; first += 32) {
        CountingBlock(format, first)
            .expect({affine_scale(kScales[0], zeros[0], bits), affine_scale(kScales[1], zeros[1], bits)},
                    [&](int i, float code) {
                      const int half = i / 32;
                      return (code - static_cast<float>(zeros[half])) * kScales[half];
                    });
      }
    }
  }
}

TEST(Decoder, AffineScalesRoundToTheNearest) {
  const auto bits_of = [](uint32_t scale, int zero, int bits) {
    return std::bit_cast<uint32_t>(affine_scale(std::bit_cast<float>(scale), zero, bits));
  };
  EXPECT_EQ(bits_of(0x3f800007, -8, 4), 0x3f800008U);
  EXPECT_EQ(bits_of(0x3f800009, 7, 4), 0x3f800017U);
  EXPECT_EQ(bits_of(0xbf80007f, -1, 8), 0xbf8000ffU);
  EXPECT_EQ(bits_of(0x3fffff81, 5, 8), 0x40000005U);
}

}  // namespace
}  // namespace shardwise::op_tests
