#pragma once

// One panel of a matrix times some rows that lie anywhere. Both of an adapter's thin products are made of these.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// A panel's weights for the inputs `k` and `k` + 1, from lane `lane` on.
template <class Weight>
SHARDWISE_SHARED void load_two_inputs(const Weight* panel, int k, int lane, Vec (&weights)[2]) {
  if constexpr (kHasPairs && __is_same(Weight, BFloat16)) {
    const auto pairs = load_bytes<Words>(panel + ptrdiff_t{k} * kPanel + 2 * lane);
    weights[0] = as_floats(pairs << 16);
    weights[1] = as_floats(pairs & 0xffff0000);
  } else {
    for (int i = 0; i < 2; ++i) weights[i] = load(panel + ptrdiff_t{k + i} * kPanel + lane);
  }
}

/// Takes the task's rows from `first` on, kRows at a time and then fewer. A row's bits are the same in any group.
template <class Weight, int kRows>
void add_panel_rows(const PanelTask& task, int first) {
  const auto* panel = reinterpret_cast<const Weight*>(task.panel.data);
  for (; first + kRows <= task.tile->count; first += kRows) {
    const int32_t* rows = task.tile->rows + first;
    const float* inputs[kRows];
    for (int row = 0; row < kRows; ++row) inputs[row] = task.in.row<float>(rows[row]);
    Vec sums[kRows][kPanelVectors] = {};
    for (int k = task.inputs.begin; k < task.inputs.end; k += 2) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Vec weights[2];
        load_two_inputs(panel, k, vector * kLanes, weights);
#pragma GCC unroll 8
        for (int row = 0; row < kRows; ++row) {
          Vec& sum = sums[row][vector];
          sum = fma(splat(inputs[row][k + 1]), weights[1], fma(splat(inputs[row][k]), weights[0], sum));
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      float* out = task.out.row<float>(rows[row]);
#pragma GCC unroll 4
      for (int vector = 0; vector < kPanelVectors; ++vector, out += kLanes) store(out, load(out) + sums[row][vector]);
    }
  }
  if constexpr (kRows > 1) add_panel_rows<Weight, kRows / 2>(task, first);
}

inline void add_panel(const PanelTask& task) {
  with_storage(task.panel.dtype, [&]<class Weight>(Weight) { add_panel_rows<Weight, 8 / kPanelVectors>(task, 0); });
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
