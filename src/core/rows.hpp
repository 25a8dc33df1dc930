#pragma once

#include <cstddef>
#include <type_traits>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"

namespace shardwise {

/// Every stored width is a multiple of this, padded with zeros, so that no kernel has a ragged edge.
inline constexpr int kTile = 16;

constexpr int padded(int width) { return round_up(width, kTile); }

/// A view of `count` rows of `width` elements, in host or device memory. It owns nothing.
template <class Type>
struct RowsOf {
  std::byte* data = nullptr;
  Type dtype{};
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

  SHARDWISE_SHARED RowsOf rows(int first, int rows) const { return {at(first, 0), dtype, rows, width, stride}; }

  SHARDWISE_SHARED RowsOf columns(int first, int columns) const {
    return {at(0, first), dtype, count, columns, stride};
  }

  SHARDWISE_SHARED bool empty() const { return count == 0 || width == 0; }

  template <class Wider>
    requires std::is_convertible_v<Type, Wider>
  operator RowsOf<Wider>() const {
    return {data, dtype, count, width, stride};
  }
};

using Rows = RowsOf<DType>;

/// Rows that follow each other with no gap.
template <class Type>
SHARDWISE_SHARED RowsOf<Type> dense_rows(void* data, Type dtype, int count, int width) {
  return {static_cast<std::byte*>(data), dtype, count, width, width};
}

}  // namespace shardwise
