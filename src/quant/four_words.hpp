#pragma once

// The vectors with which the host repacks weights. Every processor has them.

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace shardwise {

using FourWords = uint32_t __attribute__((vector_size(16)));

inline FourWords load_four(const std::byte* from) {
  FourWords words;
  std::memcpy(&words, from, sizeof(words));
  return words;
}

inline void store_four(std::byte* to, FourWords words) { std::memcpy(to, &words, sizeof(words)); }

/// The words of `a` and `b` in turn, from their first halves or their second.
inline FourWords zip_low(FourWords a, FourWords b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); }
inline FourWords zip_high(FourWords a, FourWords b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); }

inline void transpose_four(FourWords (&rows)[4]) {
  const FourWords zipped[] = {zip_low(rows[0], rows[2]), zip_low(rows[1], rows[3]), zip_high(rows[0], rows[2]),
                              zip_high(rows[1], rows[3])};
  rows[0] = zip_low(zipped[0], zipped[1]);
  rows[1] = zip_high(zipped[0], zipped[1]);
  rows[2] = zip_low(zipped[2], zipped[3]);
  rows[3] = zip_high(zipped[2], zipped[3]);
}

/// Gives `rows` x `columns` words from their transpose. Strides count bytes.
inline void transpose_words(const std::byte* from, ptrdiff_t from_stride, int rows, int columns, std::byte* to,
                            ptrdiff_t to_stride) {
  constexpr int kAtOnce = 16;  // Columns. They fill a cache line.
  const int whole_rows = rows / 4 * 4;
  const int whole_columns = columns / 4 * 4;
  for (int first = 0; first < whole_columns; first += kAtOnce) {
    const int end = first + kAtOnce < whole_columns ? first + kAtOnce : whole_columns;
    for (ptrdiff_t row = 0; row < whole_rows; row += 4) {
      for (ptrdiff_t column = first; column < end; column += 4) {
        FourWords square[4];
        for (int i = 0; i < 4; ++i) square[i] = load_four(from + (column + i) * from_stride + 4 * row);
        transpose_four(square);
        for (int i = 0; i < 4; ++i) store_four(to + (row + i) * to_stride + 4 * column, square[i]);
      }
    }
  }
  for (ptrdiff_t row = whole_columns == columns ? whole_rows : 0; row < rows; ++row) {
    for (ptrdiff_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      std::memcpy(to + row * to_stride + 4 * column, from + column * from_stride + 4 * row, 4);
  }
}

}  // namespace shardwise
