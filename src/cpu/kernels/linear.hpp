#pragma once

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr int kWidenFromRows = 24;  // From here on, widening 16-bit weights once beats doing it in each tile.
inline constexpr ptrdiff_t kPrefetchBytes = 1024;
inline constexpr ptrdiff_t kSumsSize = ptrdiff_t{kTaskRows} * kTaskOutputs;

template <class Weight>
void widen_block(const Weight* weights, ptrdiff_t panel_stride, int panels, int depth, float* to) {
  for (int panel = 0; panel < panels; ++panel) {
    const Weight* from = weights + panel * panel_stride;
    for (ptrdiff_t i = 0; i < ptrdiff_t{depth} * kPanel; i += kLanes, to += kLanes) {
      __builtin_prefetch(from + i + kDepthBlock * kPanel, 0, 2);
      store(to, load(from + i));
    }
  }
}

/// Sums one leaf for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
template <class Weight>
void sum_leaf(const LinearTask& task, const Leaf& leaf, float* sums) {
  const Matrix& matrix = task.layer.weight;
  const ptrdiff_t panel_stride = ptrdiff_t{matrix.inputs} * kPanel;
  const int rows = task.in.count;
  const int panels = task.outputs.size() / kPanel;
  const bool streams = rows <= kTileRows;  // One pass over the weights, so there is nothing to keep cached.
  const int block = streams ? matrix.inputs : kDepthBlock;
  const ptrdiff_t ahead = streams ? kPrefetchBytes / ptrdiff_t{sizeof(Weight)} : kDepthBlock * kPanel;
  float* widened = task.scratch + 4 * kSumsSize;

  bool resume = false;
  for (const Range& run : leaf.runs) {
    for (int k = run.begin; k < run.end; k += block, resume = true) {
      const int depth = min_of(block, run.end - k);
      const float* x = task.in.row<float>(0) + k;
      const Weight* weights = reinterpret_cast<const Weight*>(matrix.data) +
                              task.outputs.begin / kPanel * panel_stride + ptrdiff_t{k} * kPanel;
      if (rows >= kWidenFromRows) {
        widen_block(weights, panel_stride, panels, depth, widened);
        multiply<float>({x, task.in.stride, widened, ptrdiff_t{depth} * kPanel, depth, sums, kTaskOutputs, resume, 0},
                        rows, panels);
      } else {
        multiply<Weight>({x, task.in.stride, weights, panel_stride, depth, sums, kTaskOutputs, resume, ahead}, rows,
                         panels);
      }
    }
  }
  if (!resume) std::memset(sums, 0, sizeof(float) * rows * kTaskOutputs);
}

/// Sums a subtree into the start of the scratch. Like a binary counter, each leaf joins its finished siblings.
template <class Weight>
void sum_subtree(const LinearTask& task, Range leaves) {
  float* top = task.scratch;
  for (int index = 0; index < leaves.size(); ++index, top += kSumsSize) {
    sum_leaf<Weight>(task, task.order->leaves[leaves.begin + index], top);
    for (int bit = 1; (index & bit) != 0; bit *= 2) {
      top -= kSumsSize;
      for (int row = 0; row < task.in.count; ++row) {
        float* left = top + ptrdiff_t{row} * kTaskOutputs;
        for (int i = 0; i < task.outputs.size(); i += kLanes)
          store(left + i, load(left + i) + load(left + kSumsSize + i));
      }
    }
  }
}

/// Applies the bias, the activation and the gate to the sums in the scratch.
inline void write_outputs(const LinearTask& task, ptrdiff_t offset) {
  const Linear& layer = task.layer;
  const auto* bias = reinterpret_cast<const float*>(layer.bias);
  const int panels_each = layer.gated ? 2 : 1;
  for (int row = 0; row < task.in.count; ++row) {
    const float* sums = task.scratch + ptrdiff_t{row} * kTaskOutputs;
    const auto biased = [&](int i) {
      return bias != nullptr ? load(sums + i) + load(bias + task.outputs.begin + i) : load(sums + i);
    };
    float* out = task.out.row<float>(row) + offset + task.outputs.begin / panels_each;
    for (int panel = 0; panel < task.outputs.size(); panel += panels_each * kPanel) {
      for (int i = panel; i < panel + kPanel; i += kLanes, out += kLanes) {
        const Vec value = activate(layer.activation, biased(i));
        store(out, layer.gated ? value * biased(i + kPanel) : value);
      }
    }
  }
}

inline void linear(const LinearTask& task) {
  with_storage(task.layer.weight.dtype, [&]<class Weight>(Weight) {
    if (task.order == nullptr) {
      sum_leaf<Weight>(task, {{{0, task.layer.weight.inputs}, {0, 0}}}, task.scratch);
      write_outputs(task, 0);
      return;
    }
    for (int part = 0; part < task.order->part_count; ++part) {
      sum_subtree<Weight>(task, task.order->parts[part]);
      write_outputs(task, part * task.part_stride);
    }
  });
}

inline void add_matrix_row(const Matrix& matrix, int row, float* out) {
  with_storage(matrix.dtype, [&]<class Weight>(Weight) {
    const int lane = row % kLanes;
    const Weight* panel =
        reinterpret_cast<const Weight*>(matrix.data) + ptrdiff_t{row / kPanel} * kPanel * matrix.inputs;
    const Weight* vector = panel + row % kPanel - lane;
    for (int k = 0; k < matrix.inputs; ++k, vector += kPanel) out[k] += load(vector)[lane];
  });
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
