#pragma once

#include <type_traits>

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/fp8_product.hpp"
#include "cpu/kernels/quantized.hpp"
#include "cpu/kernels/scan.hpp"

#ifdef __AVX2__
#include "cpu/kernels/byte_product.hpp"
#endif

#ifdef __AMX_BF16__
#include "cpu/kernels/amx_product.hpp"
#include "cpu/kernels/slab_product.hpp"
#include "cpu/kernels/slab_sources.hpp"
#endif

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr int kBlockBytes = 32 << 10;  // Of a panel. All of a task's stay in the second-level cache.

template <class Weight>
void widen_block(const Weight* weights, ptrdiff_t panel_stride, int panels, int depth, float* to) {
  for (int panel = 0; panel < panels; ++panel) {
    const Weight* from = weights + panel * panel_stride;
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < ptrdiff_t{depth} * kPanel; i += kLanes, to += kLanes) store(to, load(from + i));
  }
}

/// Sums one leaf for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
template <class Weight>
void sum_leaf(const LinearTask& task, const Leaf& leaf, float* sums) {
  const Matrix& matrix = task.layer.weight;
  const int inputs = matrix.inputs / kInputsIn<Weight>;
  const ptrdiff_t x_stride = task.in.stride / kInputsIn<Weight>;
  const ptrdiff_t panel_stride = ptrdiff_t{inputs} * kPanel;
  const int rows = task.in.count;
  const int panels = task.outputs.size() / kPanel;
  const Weight* first = reinterpret_cast<const Weight*>(matrix.data) + task.outputs.begin / kPanel * panel_stride;
  const bool streams = rows <= kTileRows;  // One pass over the weights, so there is nothing to keep cached.
  constexpr int kInputBytes = sizeof(Weight) * kPanel;
  using Pass = std::conditional_t<kHasTiles, UpcomingPass, Upcoming>;
  const bool widens = task.block_stride != 0;
  const int block = streams ? inputs : (widens ? kWidenedInputs : kBlockBytes / kInputBytes);
  const int ahead = min_of(streams ? stream_bytes(rows) / kInputBytes : block, inputs);
  const int turn = inputs - ahead;  // From here on, what comes next is the start of the next task's panels.
  auto* widened = widening_scratch<float>(task);

  bool resume = false;
  for (const Range& columns : leaf.runs) {
    const Range run{columns.begin / kInputsIn<Weight>, columns.end / kInputsIn<Weight>};
    for (int k = run.begin, depth = 0; k < run.end; k += depth, resume = true) {
      depth = min_of(k < turn ? min_of(turn, run.end) - k : run.end - k, block);
      if (widens) depth = min_of(depth, kWidenedInputs - k % kWidenedInputs);
      const float* x = task.in.row<float>(0) + task.column_of(k);
      const Weight* weights = first + ptrdiff_t{k} * kPanel;
      const Weight* next = weights + ptrdiff_t{ahead} * kPanel + (k < turn ? 0 : (panels - 1) * panel_stride);
      const Upcoming upcoming = Upcoming::at(next, panel_stride);
      const Product<Weight> product{x, x_stride, weights, panel_stride, depth, sums, kTaskOutputs, resume, upcoming};
      if (widens) {
        widen_block(weights, panel_stride, panels, depth, widened);
        multiply<float, 1, UpcomingBlock>(
            {x, x_stride, widened, ptrdiff_t{depth} * kPanel, depth, sums, kTaskOutputs, resume, {upcoming}}, rows,
            panels);
      } else if (streams) {
        multiply_rows(product.template fetching<sizeof(Weight)>(Pass{upcoming}), {0, rows}, panels);
      } else {
        multiply(product, rows, panels);
      }
    }
  }
  if (!resume) std::memset(sums, 0, sizeof(float) * rows * kTaskOutputs);
}

using LeafSummer = void (*)(const LinearTask& task, const Leaf& leaf, float* sums);

/// Sums a subtree into the start of the scratch. Like a binary counter, each leaf joins its finished siblings.
inline void sum_subtree(const LinearTask& task, Range leaves, LeafSummer sum_one) {
  float* top = task.scratch;
  for (int index = 0; index < leaves.size(); ++index, top += kSumsSize) {
    sum_one(task, task.order->leaves[leaves.begin + index], top);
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

template <Activation kActivation>
void write_activated(const LinearTask& task, ptrdiff_t offset) {
  const bool gated = task.layer.gated;
  const float limit = task.layer.gate_limit;
  const int outputs = task.outputs.size();
  const int panels_each = gated ? 2 : 1;
  const auto* bias = reinterpret_cast<const float*>(task.layer.bias);
  if (bias != nullptr) bias += task.outputs.begin;
  for (int row = 0; row < task.in.count; ++row) {
    const float* sums = task.scratch + ptrdiff_t{row} * kTaskOutputs;
    const auto biased = [&](int i) { return bias != nullptr ? load(sums + i) + load(bias + i) : load(sums + i); };
    float* out = task.out.row<float>(row) + offset + task.outputs.begin / panels_each;
    for (int panel = 0; panel < outputs; panel += panels_each * kPanel, out += kPanel) {
      __builtin_prefetch(out + 8 * task.out.stride, 1);  // Rows lie too far apart for the processor to guess.
#pragma GCC unroll 4
      for (int i = 0; i < kPanel; i += kLanes) {
        const Vec value = activate(kActivation, limit > 0 ? at_most(biased(panel + i), limit) : biased(panel + i));
        const Vec up = gated ? biased(panel + kPanel + i) : splat(1);
        store(out + i, value * (limit > 0 ? task.layer.up_offset - at_most(-at_most(up, limit), limit) : up));
      }
    }
  }
}

inline void write_whole_gates(const LinearTask& task, ptrdiff_t offset) {
  with_activation(task.layer.activation, [&]<Activation kActivation>() { write_activated<kActivation>(task, offset); });
}

/// Adds the bias to the sums in the scratch, and gathers each two panels' gates in the first.
inline LinearTask with_whole_gates(LinearTask task) {
  constexpr int kHalf = kPanel / 2;
  const auto* bias = reinterpret_cast<const float*>(task.layer.bias);
  for (int row = 0; row < task.in.count; ++row) {
    float* sums = task.scratch + ptrdiff_t{row} * kTaskOutputs;
    for (int i = 0; bias != nullptr && i < task.outputs.size(); i += kLanes)
      store(sums + i, load(sums + i) + load(bias + task.outputs.begin + i));
    for (int i = kHalf; i < task.outputs.size(); i += 2 * kPanel) {
      float ups[kHalf];
      std::memcpy(ups, sums + i, sizeof(ups));
      std::memcpy(sums + i, sums + i + kHalf, sizeof(ups));
      std::memcpy(sums + i + kHalf, ups, sizeof(ups));
    }
  }
  task.layer.bias = nullptr;
  task.has_half_gates = false;
  return task;
}

/// Applies the bias, the activation and the gate to the sums in the scratch.
inline void write_outputs(const LinearTask& task, ptrdiff_t offset) {
  if (task.has_half_gates) return write_whole_gates(with_whole_gates(task), offset);
  write_whole_gates(task, offset);
}

inline void sum_and_write(const LinearTask& task, LeafSummer sum_one) {
  if (task.order == nullptr) {
    sum_one(task, {{{0, task.layer.weight.inputs}, {0, 0}}}, task.scratch);
    return write_outputs(task, 0);
  }
  for (int part = 0; part < task.order->part_count; ++part) {
    sum_subtree(task, task.order->parts[part], sum_one);
    write_outputs(task, part * task.part_stride);
  }
}

#ifdef __AMX_BF16__
inline void sum_slabs_and_write(const LinearTask& task, SlabSummer sum_run) {
  const auto write_leaves = [&](const Leaf* leaves, int count, ptrdiff_t offset) {
    sum_slab_leaves(task, leaves, count, sum_run);
    LinearTask piece = task;
    for (int first = task.outputs.begin; first < task.outputs.end; first += kTaskOutputs, piece.scratch += kSumsSize) {
      piece.outputs = {first, min_of(first + kTaskOutputs, task.outputs.end)};
      write_outputs(piece, offset);
    }
  };
  shape_tiles(task.in.count);
  const Leaf all{{{0, task.layer.weight.inputs}, {0, 0}}};
  if (task.order == nullptr) write_leaves(&all, 1, 0);
  for (int part = 0; task.order != nullptr && part < task.order->part_count; ++part) {
    const Range leaves = task.order->parts[part];
    write_leaves(task.order->leaves + leaves.begin, leaves.size(), part * task.part_stride);
  }
  release_tiles();
}

inline void sum_on_tiles_and_write(const LinearTask& task, LeafSummer summer) {
  shape_tiles(task.in.count);
  sum_and_write(task, summer);
  release_tiles();
}
#endif

inline void dense_linear(const LinearTask& task) {
#ifdef __AMX_BF16__
  if (task.has_slab_inputs) {
    const bool splits = task.layer.weight.dtype == DType::Float16;
    return sum_slabs_and_write(task, splits ? sum_slab_run<SplitWeights> : sum_slab_run<CopiedWeights>);
  }
#endif
  switch (task.layer.weight.dtype) {
    case DType::Float32:
      return sum_and_write(task, sum_leaf<float>);
    case DType::Float16:
      return sum_and_write(task, sum_leaf<Half>);
    case DType::BFloat16:
#ifdef __AMX_BF16__
      return sum_on_tiles_and_write(task, sum_leaf_on_tiles);
#else
      return sum_and_write(task, sum_leaf<std::conditional_t<kHasPairs, BFloat16Pair, BFloat16>>);
#endif
  }
}

template <BlockFormat kFormat>
void quantized_linear(const LinearTask& task) {
#ifdef __AMX_BF16__
  if (task.has_slab_inputs) return sum_slabs_and_write(task, sum_slab_run<ExpandedWeights<kFormat>>);
  if (task.expands_codes) return sum_on_tiles_and_write(task, sum_expanded_leaf<kFormat>);
#endif
#ifdef __AVX2__
  if constexpr (kFormat.code != Code::E4M3 && (kFormat.bits == 4 || kSumsQuads)) {
    if (task.has_byte_inputs) return sum_and_write(task, sum_bytes<kFormat>);
  }
#endif
  if constexpr (kFormat.code != Code::E4M3) {
    sum_and_write(task, sum_leaf_of_codes<kFormat>);
  } else {
    sum_and_write(task, sum_leaf_of_fp8);
  }
}

inline void linear(const LinearTask& task) {
  for (int i = task.outputs.begin; task.layer.bias != nullptr && i < task.outputs.end; i += kPanel) {
    __builtin_prefetch(task.layer.bias + sizeof(float) * i, 0, 2);
  }
  const WeightFormat format = task.layer.weight.format;
  if (format == WeightFormat::Dense) return dense_linear(task);
  with_quantized_format(format, [&]<WeightFormat kFormat>() { quantized_linear<blocks_of(kFormat)>(task); });
}

inline void round_to_bfloat16(const float* values, int count, uint16_t* to) {
  for (int i = 0; i < count; i += kLanes) {
    __builtin_prefetch(values + i + kValuesAhead);
    __builtin_prefetch(to + i + kValuesAhead, 1);
    const Shorts rounded = to_bfloat16(load(values + i));
    std::memcpy(to + i, &rounded, sizeof(rounded));
  }
}

inline void add_matrix_row(const Matrix& matrix, int row, float scale, float* out) {
  const int together = kHasPairs && matrix.dtype == DType::BFloat16 ? 2 : 1;
  with_storage(matrix.dtype, [&]<class Weight>(Weight) {
    const Weight* panel =
        reinterpret_cast<const Weight*>(matrix.data) + ptrdiff_t{row / kPanel} * kPanel * matrix.inputs;
    const int lane = row % kPanel * together % kLanes;
    const Weight* vector = panel + row % kPanel * together - lane;
    for (int k = 0; k < matrix.inputs; k += together, vector += kPanel * together) {
      const Vec values = load(vector);
      for (int i = 0; i < together; ++i) out[k + i] += scale * values[lane + i];
    }
  });
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
