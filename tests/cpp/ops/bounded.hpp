#pragma once

// Reference arithmetic. Each float64 value carries a bound on how far a kernel that works in float32 may be from it,
// so a tolerance follows from the formula and is never tuned.

#include <cmath>
#include <vector>

#include "core/dtype.hpp"
#include "core/function_ref.hpp"

namespace shardwise::op_tests {

/// The relative error of one float32 operation. It is a whole step, since tensor cores round towards zero.
inline constexpr double kUlp = 0x1p-23;

struct Bounded {
  double value = 0;
  double error = 0;

  double size() const { return std::abs(value) + error; }
};

/// The relative error of rounding to the nearest.
inline double unit_roundoff(DType dtype) {
  if (dtype == DType::Float32) return 0x1p-24;
  return dtype == DType::Float16 ? 0x1p-11 : 0x1p-8;
}

/// `x` once it is stored. Subnormal float16 values are 2^-24 apart, and other subnormals may be flushed.
inline Bounded stored_as(DType dtype, Bounded x) {
  return {x.value, x.error + unit_roundoff(dtype) * x.size() + (dtype == DType::Float16 ? 0x1p-25 : 0x1p-126)};
}

inline Bounded operator+(Bounded a, Bounded b) {
  return {a.value + b.value, a.error + b.error + kUlp * (a.size() + b.size())};
}

inline Bounded operator-(Bounded a, Bounded b) { return a + Bounded{-b.value, b.error}; }

inline Bounded operator*(Bounded a, Bounded b) {
  return {a.value * b.value, a.error * b.size() + b.error * a.size() + kUlp * a.size() * b.size()};
}

/// A sum in any order. No term passes through more additions than there are terms.
class Sum {
 public:
  void add(Bounded term) {
    total_ = {total_.value + term.value, total_.error + term.error};
    size_ += term.size();
    ++terms_;
  }

  Bounded total() const { return total(terms_); }

  /// For a kernel whose longest chain of additions is known to be shorter.
  Bounded total(int chain) const { return {total_.value, total_.error + chain * kUlp * size_}; }

 private:
  Bounded total_;
  double size_ = 0;
  int terms_ = 0;
};

/// Dense rows on the host.
template <class T>
struct Grid {
  int rows = 0;
  int columns = 0;
  std::vector<T> cells;

  Grid() = default;
  Grid(int row_count, int column_count) : rows(row_count), columns(column_count), cells(size_t{1} * rows * columns) {}
  Grid(int row_count, int column_count, FunctionRef<T(int row, int column)> cell) : Grid(row_count, column_count) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) (*this)[row][column] = cell(row, column);
    }
  }

  T* operator[](int row) { return cells.data() + ptrdiff_t{row} * columns; }
  const T* operator[](int row) const { return cells.data() + ptrdiff_t{row} * columns; }
};

using Values = Grid<float>;
using Expected = Grid<Bounded>;

}  // namespace shardwise::op_tests
