#pragma once

// How pages hold keys and values.

#include <cstdint>

#include "quant/e4m3.hpp"

namespace shardwise {

enum class CacheFormat : uint8_t {
  Dense,  // In the model's type.
  Fp8,    // An E4M3 code for each element, and a CacheScale for each token's key, value or latent in each head.
};

/// A power of two, as E8M0, that brings the largest element of a head to between 128 and 256.
///
/// It stays between 2^-15 and 2^7, so that every model type holds a code times its scale exactly, and a kernel that
/// widens its operands has the bits of one that reads them so. Elements saturate at 57,344.
///
/// A head with a NaN or an infinity gets a scale of NaN, so readers need not look for that among the codes.
struct CacheScale {
  static constexpr int kOne = 127;
  static constexpr int kLeast = kOne - 15;
  static constexpr int kMost = kOne + 7;
  static constexpr int kNotFinite = 255;

  uint8_t bits;

  /// Orders elements by their size, with NaN last.
  SHARDWISE_SHARED static uint32_t magnitude(float value) { return __builtin_bit_cast(uint32_t, value) & 0x7fffffff; }

  SHARDWISE_SHARED static CacheScale covering(uint32_t largest_magnitude) {
    const auto exponent = static_cast<int>(largest_magnitude >> 23);
    return {static_cast<uint8_t>(exponent == kNotFinite ? exponent : min_of(max_of(exponent - 7, +kLeast), +kMost))};
  }

  /// The scale times 2^shift, for a shift of up to 120.
  SHARDWISE_SHARED float shifted(int shift) const {
    return __builtin_bit_cast(float, bits == kNotFinite ? 0x7fc00000 : (bits + shift) << 23);
  }

  SHARDWISE_SHARED uint8_t encode(float value) const { return to_e4m3(value * shifted(2 * (kOne - bits))); }
};

}  // namespace shardwise
