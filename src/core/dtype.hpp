#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/arithmetic.hpp"

namespace shardwise {

/// An element of the last two is a block of quantised weights, as blocks.hpp describes.
enum class DType : uint8_t { Float32, Float16, BFloat16, Int8Block, Int4Block };

SHARDWISE_SHARED constexpr bool is_block(DType dtype) { return dtype >= DType::Int8Block; }

SHARDWISE_SHARED constexpr size_t size_of(DType dtype) {
  constexpr uint64_t kBytes = 0x24'42'02'02'04;  // As a table that device code can read.
  return kBytes >> 8 * static_cast<int>(dtype) & 0xff;
}

const char* name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);

/// Converts `count` contiguous elements, rounding to the nearest even. Neither side need be aligned. Blocks are only
/// copied, to their own type.
void convert(const void* from, DType from_type, void* to, DType to_type, size_t count);

}  // namespace shardwise
