#pragma once

#include <cstddef>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"

namespace shardwise {

/// Every stored width is a multiple of this, padded with zeros, so that no kernel has a ragged edge.
inline constexpr int kTile = 16;

constexpr int padded(int width) { return round_up(width, kTile); }

/// A view of `count` rows of `width` elements, in host or device memory. It owns nothing.
struct Rows {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;
  int count = 0;
  int width = 0;
  ptrdiff_t stride = 0;  // Elements from one row to the next.

  template <class T>
  SHARDWISE_SHARED T* row(int index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }

  SHARDWISE_SHARED std::byte* at(int row, int column) const {
    return data + (row * stride + column) * static_cast<ptrdiff_t>(size_of(dtype));
  }

  SHARDWISE_SHARED Rows rows(int first, int rows) const { return {at(first, 0), dtype, rows, width, stride}; }

  SHARDWISE_SHARED Rows columns(int first, int columns) const { return {at(0, first), dtype, count, columns, stride}; }

  SHARDWISE_SHARED bool empty() const { return count == 0 || width == 0; }
};

/// Rows that follow each other with no gap.
SHARDWISE_SHARED Rows dense_rows(void* data, DType dtype, int count, int width) {
  return {static_cast<std::byte*>(data), dtype, count, width, width};
}

}  // namespace shardwise
