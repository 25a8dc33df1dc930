#pragma once

// bfloat16 products on AMX. An instruction sums a slab of 32 inputs. Slabs count from the start of a run, and one row
// takes the same instructions as many, so a row's bits depend on neither the ranks nor the batch.

#include <utility>

#include "cpu/kernels/amx.hpp"
#include "cpu/kernels/expanded_product.hpp"

namespace shardwise::cpu::amx {

inline constexpr int kSlab = 32;
inline constexpr int kSlabBytes = kSlab * kPanel * sizeof(BFloat16);
inline constexpr int kAmxRows = 16;
inline constexpr int kFirstInputs = 4;  // Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
inline constexpr int kFirstWeights = 6;

template <int kCount, class Visitor>
SHARDWISE_SHARED void for_each_constant(Visitor visit) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) __attribute__((always_inline)) {
    (visit.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

/// Some inputs of a task, for some of its rows and panels.
struct Block {
  const LinearTask& task;
  Range inputs;
  bool resume;
  int ahead;    // Inputs between those that are summed and those that are prefetched.
  Range lines;  // Of a slab, which this block prefetches.
  int row;
  int panel;
  float* sums;
};

template <int kRowTiles, int kPanels>
void multiply_block(const Block& block) {
  const LinearTask& task = block.task;
  const int width = task.layer.weight.inputs;
  const ptrdiff_t panel_stride = ptrdiff_t{width} * kPanel;
  const ptrdiff_t x_stride = task.in.stride;
  const BFloat16* weights = reinterpret_cast<const BFloat16*>(task.layer.weight.data) +
                            (task.outputs.begin / kPanel + block.panel) * panel_stride;
  const BFloat16* x = task.in.row<BFloat16>(block.row);
  const ptrdiff_t to_next_task = (task.outputs.size() / kPanel - 1) * panel_stride;
  const int ahead = block.ahead;
  const Range lines = block.lines;
  constexpr ptrdiff_t kSumBytes = sizeof(float) * kTaskOutputs;
  const auto sums = [&](int tile) {
    return block.sums + ptrdiff_t{block.row + tile / kPanels * kAmxRows} * kTaskOutputs +
           ptrdiff_t{block.panel + tile % kPanels} * kPanel;
  };
  const auto add_slab = [&](int k, const BFloat16* slab, ptrdiff_t stride) __attribute__((always_inline)) {
    for_each_constant<kPanels>([&]<int kAcross>() __attribute__((always_inline)) {
      load_tile<kFirstWeights + kAcross % 2>(slab + kAcross * stride, kTileBytes);
      for_each_constant<kRowTiles>([&]<int kDown>() __attribute__((always_inline)) {
        if (kAcross == 0) stream_tile<kFirstInputs + kDown>(x + x_stride * kDown * kAmxRows + k, 2 * x_stride);
        multiply_tiles<kDown * kPanels + kAcross, kFirstInputs + kDown, kFirstWeights + kAcross % 2>();
      });
    });
  };

  for_each_constant<kRowTiles * kPanels>(
      [&]<int kTile>() { block.resume ? load_tile<kTile>(sums(kTile), kSumBytes) : clear_tile<kTile>(); });
  int k = block.inputs.begin;
  for (const int end = block.inputs.end; k + kSlab <= end; k += kSlab) {
    const BFloat16* upcoming = weights + ptrdiff_t{k + ahead} * kPanel + (k + ahead < width ? 0 : to_next_task);
    for (int line = lines.begin; line < lines.end; ++line) {
      for (int panel = 0; panel < kPanels; ++panel)
        __builtin_prefetch(upcoming + panel * panel_stride + ptrdiff_t{line} * kLine / 2, 0, 2);
    }
    add_slab(k, weights + ptrdiff_t{k} * kPanel, panel_stride);
  }
  if (k < block.inputs.end) {  // Half a slab. Zeros stand in for the weights beyond it.
    alignas(kLine) BFloat16 padded[kPanels][kSlab * kPanel] = {};
    for (int panel = 0; panel < kPanels; ++panel)
      std::memcpy(padded[panel], weights + panel * panel_stride + ptrdiff_t{k} * kPanel, kSlabBytes / 2);
    add_slab(k, padded[0], ptrdiff_t{kSlab} * kPanel);
  }
  for_each_constant<kRowTiles * kPanels>([&]<int kTile>() { store_tile<kTile>(sums(kTile), kSumBytes); });
}

/// Two panels' weights stay in the first-level cache while the rows pass by.
inline void multiply_rows_by_pairs(Block block) {
  const int panels = block.task.outputs.size() / kPanel;
  const int rows = block.task.in.count;
  const int passes = ceil_div(rows, 2 * kAmxRows);
  for (block.panel = 0; block.panel < panels; block.panel += 2) {
    for (int pass = 0; pass < passes; ++pass) {
      block.row = 2 * kAmxRows * pass;
      block.lines = even_part(kSlabBytes / kLine, passes, pass);
      const bool wide = panels - block.panel > 1;
      if (rows - block.row > kAmxRows) {
        (wide ? multiply_block<2, 2> : multiply_block<2, 1>)(block);
      } else {
        (wide ? multiply_block<1, 2> : multiply_block<1, 1>)(block);
      }
    }
  }
}

/// Sums one leaf into `sums` [rows][kTaskOutputs]. It reads and writes whole tiles, up to kSpareRows beyond the task's.
inline void sum_leaf_on_tiles(const LinearTask& task, const Leaf& leaf, float* sums) {
  constexpr int kCachedInputs = 512;
  constexpr int kStreamedInputs = 4 * kSlab;
  const bool streams = task.in.count <= kAmxRows;
  const int depth = streams ? task.layer.weight.inputs : kCachedInputs;
  Block block{task, {}, false, streams ? kStreamedInputs : kCachedInputs, {0, kSlabBytes / kLine}, 0, 0, sums};
  for (const Range& run : leaf.runs) {
    for (int k = run.begin; k < run.end; k += depth, block.resume = true) {
      block.inputs = {k, min_of(k + depth, run.end)};
      streams&& task.outputs.size() == kTaskOutputs ? multiply_block<1, kTaskOutputs / kPanel>(block)
                                                    : multiply_rows_by_pairs(block);
    }
  }
  if (!block.resume) std::memset(sums, 0, sizeof(float) * task.in.count * kTaskOutputs);
}

/// The same for quantised weights, which are expanded a chunk at a time into the first-level cache.
template <BlockFormat kFormat>
void sum_expanded_leaf(const LinearTask& task, const Leaf& leaf, float* sums) {
  LinearTask part = task;
  part.outputs = {0, task.outputs.size()};
  Block block{part, {}, false, 0, {}, 0, 0, sums};
  for (const Range& run : leaf.runs) {
    for (int k = run.begin; k < run.end; k += kExpandedInputs, block.resume = true) {
      block.inputs = {0, min_of(kExpandedInputs, run.end - k)};
      expand_codes<kFormat>(task, {k, k + block.inputs.end}, widening_scratch<BFloat16>(task));
      part.in = task.in.columns(k, block.inputs.end);
      part.layer.weight = {widening_scratch<std::byte>(task), DType::BFloat16, part.outputs.end, block.inputs.end};
      multiply_rows_by_pairs(block);
    }
  }
  if (!block.resume) std::memset(sums, 0, sizeof(float) * task.in.count * kTaskOutputs);
}

inline void shape_tiles(int rows) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = kTileBytes;
    shapes.rows[tile] = tile < kFirstWeights ? min_of(rows, kAmxRows) : kSlab / 2;
  }
  configure_tiles(shapes);
}

}  // namespace shardwise::cpu::amx
