#pragma once

#include "cpu/kernels.hpp"
#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline Vec load_or_zero(const void* vector, ptrdiff_t offset) {
  return vector != nullptr ? load(static_cast<const float*>(vector) + offset) : Vec{};
}

/// `sum_at` gives the sum of the terms at an offset.
template <class SumAt>
SHARDWISE_SHARED void add_sums(const ResidualUpdate& update, int row, SumAt sum_at) {
  const int width = update.residual.width;
  const Vector biases[] = {update.biases[0], update.biases[1]};
  const float branch_scale = update.branch_scale;
  float* residual = update.residual.row<float>(row);
  for (int term = 0; term < update.terms; ++term) {
    const bool starts = update.starts_residual && term == 0;
    const ptrdiff_t source = ptrdiff_t{row} * update.terms + term;
    const float scale = update.scales != nullptr ? update.scales[source] : 1;
    for (int i = 0; i < width; i += kLanes) {
      const Vec sum = sum_at(source * width + i) * scale + (load_or_zero(biases[0], i) + load_or_zero(biases[1], i));
      store(residual + i, starts ? sum * branch_scale : load(residual + i) + sum * branch_scale);
    }
  }
}

inline void add_terms(const float* const* terms, int term_count, const ResidualUpdate& update, int row) {
  const float* present[2] = {};
  int count = 0;
  for (int slot = 0; slot < term_count; ++slot) {
    if (terms[slot] != nullptr) present[count++ % 2] = terms[slot];
  }
  if (count <= 2) {  // Any tree gives them the same sum.
    return add_sums(update, row,
                    [=](ptrdiff_t at) { return load_or_zero(present[0], at) + load_or_zero(present[1], at); });
  }
  add_sums(update, row, [=](ptrdiff_t at) {
    Vec sum{};
    for (int group = 0; group < term_count; group += kLeaves) {
      Vec term[kLeaves];
      for (int slot = 0; slot < kLeaves; ++slot) term[slot] = load_or_zero(terms[group + slot], at);
      sum += tree_sum(term);
    }
    return sum;
  });
}

inline void normalize_row(const ResidualUpdate& update, int row) {
  const Norm& norm = update.norm;
  const int width = update.residual.width;
  float* residual = update.residual.row<float>(row);
  float* normed = update.normed.row<float>(row);
  if (norm.weight == nullptr) {
    std::memcpy(normed, residual, sizeof(float) * width);
    return;
  }

  const auto count = static_cast<float>(norm.width);
  Vec sum{};
  if (norm.kind == NormKind::Layer) {
    for (int i = 0; i < width; i += kLanes) sum += load(residual + i);
  }
  const float mean = sum_lanes(sum) / count;
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec deviation = lane_numbers() < static_cast<float>(norm.width - i) ? load(residual + i) - mean : Vec{};
    squares = fma(deviation, deviation, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / count + norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const Vec weight =
        lane_numbers() < static_cast<float>(norm.width - i) ? load_or_zero(norm.weight, i) + norm.offset : Vec{};
    const Vec value = fma((load(residual + i) - mean) * scale, weight, load_or_zero(norm.bias, i));
    store(normed + i, value);
    if (norm.replaces_residual) store(residual + i, value);
  }
}

inline float sum_squares(const float* values, int count) {
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) squares = fma(load(values + i), load(values + i), squares);
  return sum_lanes(squares);
}

inline void update_row(const float* const* terms, int term_count, const ResidualUpdate& update, int row) {
  if (term_count > 0 && update.sum_norm.weight != nullptr) {
    ResidualUpdate alone = update;
    alone.residual = update.normed;
    alone.norm = update.sum_norm;
    alone.starts_residual = true;
    alone.branch_scale = 1;
    add_terms(terms, term_count, alone, row);
    normalize_row(alone, row);
    add_sums(
        {.residual = update.residual, .starts_residual = update.starts_residual, .branch_scale = update.branch_scale},
        row, [&](ptrdiff_t at) { return load(update.normed.row<float>(0) + at); });
  } else if (term_count > 0) {
    add_terms(terms, term_count, update, row);
  }
  if (update.residual_scale != nullptr) {
    float* residual = update.residual.row<float>(row);
    for (int i = 0; i < update.residual.width; i += kLanes)
      store(residual + i, load(residual + i) * *update.residual_scale);
  }
  normalize_row(update, row);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
