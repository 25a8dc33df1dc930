#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"

namespace shardwise {

/// To the nearest even code, or else the largest. It selects rather than branches, so that loops over it vectorise.
SHARDWISE_SHARED uint8_t to_e4m3(float value) {
  constexpr float kSubnormalRounder = 0x1p14F;  // Floats from here on are 2^-9 apart, as subnormal codes are.
  const int32_t size = __builtin_bit_cast(int32_t, value) & INT32_MAX;
  const int32_t normal = (size - ((127 - 7) << 23) + 0x7ffff + ((size >> 20) & 1)) >> 20;
  const int32_t subnormal = __builtin_bit_cast(int32_t, __builtin_bit_cast(float, size) + kSubnormalRounder) -
                            __builtin_bit_cast(int32_t, kSubnormalRounder);
  const int32_t is_subnormal = -static_cast<int32_t>(size < __builtin_bit_cast(int32_t, 0x1p-6F));
  const int32_t code = min_of((subnormal & is_subnormal) | (normal & ~is_subnormal), 0x7e);
  return static_cast<uint8_t>(code | ((__builtin_bit_cast(uint32_t, value) >> 24) & 0x80));
}

}  // namespace shardwise
