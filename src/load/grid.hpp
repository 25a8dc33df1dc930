#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "load/source.hpp"

namespace shardwise {

/// Rows of bytes that have been read. Some bytes past the last may be loaded, though they mean nothing.
class Patch {
 public:
  static constexpr size_t kSlackBytes = 16;

  Patch() = default;
  Patch(int rows, ptrdiff_t stride)
      : bytes_(std::make_unique_for_overwrite<std::byte[]>(rows * stride + kSlackBytes)), stride_(stride) {}

  std::byte* row(int index) const { return bytes_.get() + (skipped_ + index) * stride_; }
  ptrdiff_t stride() const { return stride_; }
  void skip_rows(int count) { skipped_ += count; }

  template <class T>
  T get(int index, ptrdiff_t column) const {
    T value;
    std::memcpy(&value, row(index) + sizeof(T) * column, sizeof(T));
    return value;
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  ptrdiff_t stride_ = 0;
  ptrdiff_t skipped_ = 0;
};

/// A dense tensor of codes, scales or zero points, seen with outputs along its rows. A unit may hold several values.
struct Grid {
  std::string name;  // As the checkpoint calls it.
  std::shared_ptr<Storage> storage;
  size_t offset = 0;  // Bytes.
  int unit = 1;       // Bytes: 1, 2 or 4.
  int rows = 0;
  int columns = 0;
  bool transposed = false;  // It is stored [columns, rows].

  /// Throws unless it has this size, and lies inside its storage.
  void check(int wanted_rows, int wanted_columns) const;

  /// Reads through gaps of up to `gap` bytes, which costs less than a call for each line.
  Patch read(Range some_rows, Range some_columns, size_t gap = 0) const;

  /// The same, as it is stored.
  Patch read_lines(Range lines, Range units, size_t gap = 0) const;
};

}  // namespace shardwise
