#pragma once

#include <cstdint>

#include "core/rows.hpp"

namespace shardwise {

/// A matrix in someone else's layout, as [groups, rows in a group, columns]. Strides count elements.
struct StridedMatrix {
  const std::byte* data = nullptr;
  DType dtype = DType::Float32;
  int group_size = 1;
  int64_t group_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  SHARDWISE_SHARED int64_t element(int row, int column) const {
    return row / group_size * group_stride + row % group_size * row_stride + column * column_stride;
  }
};

/// `count` indices of a source axis from `from` on. They are stored from `to` on, in groups that lie `stride` apart.
struct Stripes {
  int from = 0;
  int count = 0;
  int to = 0;
  int group = 1;
  int stride = 0;  // It may be negative.

  SHARDWISE_SHARED int place(int index) const { return to + index / group * stride + index % group; }
};

/// Converts a rectangle of one matrix into its places in another, which is stored row by row.
struct StridedCopy {
  StridedMatrix from;
  Stripes rows;
  Stripes columns;
  Rows to;

  /// Both count from the rectangle's corner.
  SHARDWISE_SHARED const std::byte* source(int row, int column) const {
    return from.data + from.element(rows.from + row, columns.from + column) * static_cast<int64_t>(size_of(from.dtype));
  }
  SHARDWISE_SHARED std::byte* target(int row, int column) const {
    return to.at(rows.place(row), columns.place(column));
  }

  /// Whether every `width` columns are neighbours on both sides, and aligned as one value of their size.
  bool moves_in_packs(int width) const {
    const auto is_aligned = [&](const std::byte* data, DType dtype) {
      return reinterpret_cast<uintptr_t>(data) % (width * size_of(dtype)) == 0;
    };
    const auto divides = [&](auto... counts) { return ((counts % width == 0) && ...); };
    return from.column_stride == 1 && is_aligned(from.data, from.dtype) && is_aligned(to.data, to.dtype) &&
           divides(from.group_stride, from.row_stride, to.stride, columns.from, columns.count, columns.to,
                   columns.group, columns.stride);
  }
};

}  // namespace shardwise
