#pragma once

#include "backend/ops.hpp"

namespace shardwise {

/// Cuts a quantised matrix into tall, narrow patches of whole tiles, for a file that holds its transpose. A band of
/// rows would be some tens of bytes of each of that file's lines, and a call to read costs as much as copying
/// thousands.
class Patches {
 public:
  static constexpr int kBytes = 1 << 20;  // At most.

  explicit Patches(const Matrix& matrix)
      : matrix_(matrix),
        tile_bytes_(blocks_of(matrix.format).tile_bytes()),
        height_(kTileBlocks * even_share(matrix.outputs / kTileBlocks, kBytes / kLeastWidth / tile_bytes_)),
        width_(max_of(kBytes / 2 / (height_ / kTileBlocks * tile_bytes_), kLeastWidth)) {}

  int count() const { return ceil_div(matrix_.outputs, height_) * across(); }

  Range rows(int index) const {
    const int first = index / across() * height_;
    return {first, min_of(first + height_, matrix_.outputs)};
  }

  Range blocks(int index) const {
    const int first = index % across() * width_;
    return {first, min_of(first + width_, matrix_.width())};
  }

  /// Where its first tile belongs, and the bytes from one row of the matrix's tiles to the next.
  std::byte* place(int index) const {
    return matrix_.data + rows(index).begin * matrix_.row_bytes() + ptrdiff_t{tile_bytes_} * blocks(index).begin;
  }
  size_t pitch() const { return kTileBlocks * matrix_.row_bytes(); }

 private:
  static constexpr int kLeastWidth = 4;  // So that a GPU copies runs of 2 KB or more.

  int across() const { return ceil_div(matrix_.width(), width_); }

  Matrix matrix_;
  int tile_bytes_;
  int height_;
  int width_;
};

}  // namespace shardwise
