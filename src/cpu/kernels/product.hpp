#pragma once

// The one matrix product of the CPU back end. Linear layers and both halves of attention use it.

#include "cpu/kernels.hpp"
#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr int kPanelVectors = kPanel / kLanes;
inline constexpr int kTileRows = min_of(6, kAccumulators / kPanelVectors);

/// sums[row][output] (+)= the sum over k < depth of x[row][k] * weights[output's panel][k][output's lane].
template <class Weight>
struct Product {
  const float* x;
  ptrdiff_t x_stride;
  const Weight* weights;
  ptrdiff_t panel_stride;
  int depth;
  float* sums;
  ptrdiff_t sum_stride;
  bool resume;      // Continue from `sums` instead of from zero.
  ptrdiff_t ahead;  // How far beyond the weights being read to prefetch, in elements.
};

/// Keeps kRows x kPanels panels of sums in registers for the whole depth.
template <int kRows, int kPanels, class Weight>
void multiply_tile(const Product<Weight>& product, int first_row, int first_panel) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kLineInputs = 64 / (sizeof(Weight) * kPanel);  // Inputs of a panel in one cache line.
  const ptrdiff_t x_stride = product.x_stride;
  const ptrdiff_t panel_stride = product.panel_stride;
  const ptrdiff_t ahead = product.ahead;
  const float* x = product.x + first_row * x_stride;
  const Weight* weights = product.weights + first_panel * panel_stride;
  float* sums = product.sums + first_row * product.sum_stride + ptrdiff_t{first_panel} * kPanel;

  Vec sum[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* saved = sums + i / kVectors * product.sum_stride + ptrdiff_t{i % kVectors} * kLanes;
    sum[i / kVectors][i % kVectors] = product.resume ? load(saved) : Vec{};
  }

  const auto step = [&]() __attribute__((always_inline)) {
    Vec weight[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      weight[v] = load(weights + v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes);
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec value = splat(x[row * x_stride]);
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) sum[row][v] = fma(value, weight[v], sum[row][v]);
    }
    ++x;
    weights += kPanel;
  };
  int left = product.depth;
  for (; ahead != 0 && left >= kLineInputs; left -= kLineInputs) {
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel) __builtin_prefetch(weights + panel * panel_stride + ahead, 0, 2);
#pragma GCC unroll 2
    for (int i = 0; i < kLineInputs; ++i) step();
  }
  for (; left > 0; --left) step();

#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums + i / kVectors * product.sum_stride + ptrdiff_t{i % kVectors} * kLanes, sum[i / kVectors][i % kVectors]);
  }
}

/// Covers `panels` with the widest tiles that fit the registers.
template <int kRows, int kPanels = 4, class Weight>
void multiply_panels(const Product<Weight>& product, int first_row, Range panels) {
  if constexpr (kRows * kPanels * kPanelVectors <= kAccumulators) {
    for (; panels.size() >= kPanels; panels.begin += kPanels) {
      multiply_tile<kRows, kPanels>(product, first_row, panels.begin);
    }
  }
  if constexpr (kPanels > 1) multiply_panels<kRows, kPanels / 2>(product, first_row, panels);
}

template <int kRows = kTileRows, class Weight>
void multiply_rows(const Product<Weight>& product, Range rows, int panels) {
  if (rows.size() == kRows) {
    multiply_panels<kRows>(product, rows.begin, {0, panels});
  } else if constexpr (kRows > 1) {
    multiply_rows<kRows - 1>(product, rows, panels);
  }
}

template <class Weight>
void multiply(Product<Weight> product, int rows, int panels) {
  const int tiles = ceil_div(rows, kTileRows);
  for (int tile = 0; tile < tiles; ++tile) {
    multiply_rows(product, even_part(rows, tiles, tile), panels);
    product.ahead = 0;  // The first tile has brought the weights in.
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
