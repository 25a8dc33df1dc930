#include <algorithm>
#include <cstring>

#include "core/errors.hpp"
#include "load/source.hpp"

namespace shardwise {
namespace {

// Eight vectors of four sums, which stay in the registers of any processor.
using FourSums = float __attribute__((vector_size(16)));
constexpr int kSumVectors = 8;
constexpr int kStripColumns = 4 * kSumVectors;

/// One row of the product, over one strip of the right factor.
void sum_strip(const float* left, Rows right, float* out) {
  FourSums sums[kSumVectors] = {};
  for (int term = 0; term < right.count; ++term) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kSumVectors; ++vector) {
      FourSums factors;
      std::memcpy(&factors, right.row<float>(term) + 4 * vector, sizeof(factors));
      sums[vector] += left[term] * factors;
    }
  }
  std::memcpy(out, sums, sizeof(sums));
}

}  // namespace

void LowRankUpdate::check(int outputs, int inputs) const {
  const auto [rows, rank] = left.checked_size();
  const auto [terms, columns] = right.checked_size();
  if (rows != outputs || rank != terms || columns != inputs) {
    fail(ErrorKind::Checkpoint, "tensors ", left.name, " and ", right.name, " in ", left.storage->name(), " are ", rows,
         " x ", rank, " and ", terms, " x ", columns, ", whose product is not the ", outputs, " x ", inputs,
         " that the config needs; use the base model that this adapter was trained on");
  }
}

void LowRankUpdate::add_to(int output, int input, Rows values) const {
  const int rank = left.checked_size().second;
  // The padding lets the last strip be whole. An odd number of strips keeps the rows in different sets of the cache.
  const int stride = (ceil_div(values.width, kStripColumns) | 1) * kStripColumns;
  std::vector<float> left_values(size_t{1} * values.count * rank);
  std::vector<float> right_values(size_t{1} * rank * stride);
  const Rows lefts = dense_rows(left_values.data(), DType::Float32, values.count, rank);
  const Rows rights = dense_rows(right_values.data(), DType::Float32, rank, stride);
  left.read(output, 0, lefts);
  right.read(0, input, rights.columns(0, values.width));

  for (int first = 0; first < values.width; first += kStripColumns) {
    const int count = std::min(kStripColumns, values.width - first);
    for (int row = 0; row < values.count; ++row) {
      float sums[kStripColumns];
      sum_strip(lefts.row<float>(row), rights.columns(first, kStripColumns), sums);
      float* sum_into = values.row<float>(row) + first;
      for (int column = 0; column < count; ++column) sum_into[column] += scale * sums[column];
    }
  }
}

}  // namespace shardwise
