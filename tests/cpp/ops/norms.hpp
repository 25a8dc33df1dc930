#pragma once

#include <optional>

#include "harness.hpp"

namespace shardwise::op_tests {

struct NormOptions {
  NormKind kind = NormKind::Rms;
  bool biased = false;
  float offset = 0;
  bool replaces_residual = false;
};

/// A norm with random parameters, or without `options` none, which passes values through.
class ReferenceNorm {
 public:
  ReferenceNorm(DType dtype, std::optional<NormOptions> options, int width, int seed);

  Norm upload(Device& device) const;

  /// Normalises a padded row in place.
  void apply(Bounded* row) const;

 private:
  Norm norm_;
  Values weight_;
  Values bias_;
};

/// Padded rows with a mean and a last value that a norm cannot miss unnoticed.
Values lopsided_values(DType dtype, int seed, int rows, int width);

inline Expected exactly(const Values& values) {
  return {values.rows, values.columns, [&](int row, int column) { return Bounded{values[row][column]}; }};
}

inline void expect_stored(const std::string& what, Device& device, Rows rows, const Expected& expected) {
  expect_close(what, device.read(rows),
               [&](int row, int column) { return stored_as(rows.dtype, expected[row][column]); });
}

}  // namespace shardwise::op_tests
