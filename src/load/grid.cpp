#include "load/grid.hpp"

#include <algorithm>

#include "core/errors.hpp"
#include "quant/four_words.hpp"

namespace shardwise {
namespace {

constexpr int kLineBytes = 64;  // Of the processor's cache.

template <class Unit>
void transpose_units(const Patch& lines, int rows, int columns, const Patch& out) {
  constexpr int kAtOnce = kLineBytes / sizeof(Unit);
  const ptrdiff_t stride = lines.stride();
  for (int first = 0; first < columns; first += kAtOnce) {
    const int count = std::min(kAtOnce, columns - first);
    for (int row = 0; row < rows; ++row) {
      const std::byte* from = lines.row(first) + sizeof(Unit) * row;
      std::byte* to = out.row(row) + sizeof(Unit) * first;
#pragma GCC unroll 4
      for (int column = 0; column < count; ++column)
        std::memcpy(to + sizeof(Unit) * column, from + column * stride, sizeof(Unit));
    }
  }
}

}  // namespace

void Grid::check(int wanted_rows, int wanted_columns) const {
  if (rows != wanted_rows || columns != wanted_columns) {
    fail(ErrorKind::Checkpoint, "tensor ", name, " in ", storage->name(), " is ", rows, " x ", columns,
         " where the config needs ", wanted_rows, " x ", wanted_columns,
         "; use the config that belongs to these weights");
  }
  if (offset > storage->size() || (storage->size() - offset) / unit < size_t{1} * rows * columns) {
    fail(ErrorKind::Checkpoint, "tensor ", name, " reaches past the end of ", storage->name(),
         "; the file is truncated, so copy or download it again");
  }
}

Patch Grid::read_lines(Range lines, Range units, size_t gap) const {
  const ptrdiff_t stride = ptrdiff_t{unit} * (transposed ? rows : columns);
  const ptrdiff_t bytes = ptrdiff_t{unit} * units.size();
  const size_t start = offset + lines.begin * stride + ptrdiff_t{unit} * units.begin;
  if (static_cast<size_t>(stride - bytes) <= gap) {
    Patch patch(lines.size(), stride);
    storage->read(start, (lines.size() - 1) * stride + bytes, patch.row(0));
    return patch;
  }
  // An odd number of cache lines keeps the rows in different sets of the cache.
  Patch patch(lines.size(), (ceil_div<ptrdiff_t>(bytes, kLineBytes) | 1) * kLineBytes);
  for (int line = 0; line < lines.size(); ++line) storage->read(start + line * stride, bytes, patch.row(line));
  return patch;
}

Patch Grid::read(Range some_rows, Range some_columns, size_t gap) const {
  if (!transposed) return read_lines(some_rows, some_columns, gap);
  const Patch lines = read_lines(some_columns, some_rows, gap);
  Patch upright(some_rows.size(), ptrdiff_t{unit} * some_columns.size());
  if (unit == 4) {
    transpose_words(lines.row(0), lines.stride(), some_rows.size(), some_columns.size(), upright.row(0),
                    upright.stride());
  } else {
    (unit == 2 ? transpose_units<uint16_t> : transpose_units<uint8_t>)(lines, some_rows.size(), some_columns.size(),
                                                                       upright);
  }
  return upright;
}

}  // namespace shardwise
