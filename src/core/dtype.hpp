#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/arithmetic.hpp"

namespace shardwise {

enum class DType : uint8_t { Float32, Float16, BFloat16 };

SHARDWISE_SHARED constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return 4;
    case DType::Float16:
    case DType::BFloat16:
      return 2;
  }
  __builtin_unreachable();
}

const char* name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

/// Converts `count` contiguous elements, rounding to the nearest even. Neither side need be aligned.
void convert(const void* from, DType from_type, void* to, DType to_type, size_t count);

}  // namespace shardwise
