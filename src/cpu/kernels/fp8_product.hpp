#pragma once

// Products of E4M3 codes, which span too many bits for whole numbers, and float32 inputs. A block's products are one
// chain of multiply-adds, which is scaled and added to those before it. Few rows and many get the same bits.

#include "cpu/kernels/codes.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr BlockFormat kFp8Blocks = blocks_of(WeightFormat::Fp8);

/// sums[row][output] += the product over `inputs`, with codes that are decoded in registers.
struct Fp8Product {
  const LinearTask& task;
  Range inputs;
  float* sums;
};

/// Vector `v` of the scales of a block.
SHARDWISE_SHARED Vec load_fp8_scale(const Tiles<kFp8Blocks>& tiles, int input, int v) {
  const float* scales = tiles.group_scales(input) + v / kPanelVectors * tiles.group_stride();
  return load(scales + ptrdiff_t{v % kPanelVectors} * kLanes) * kE4M3Unit;
}

template <int kRows, int kVectors, int kPanels>
SHARDWISE_SHARED void add_fp8_word(Vec (&sum)[kRows][kVectors], const float* x, ptrdiff_t x_stride,
                                   PanelPlaces<kPanels> words) {
#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    Vec weights[kFp8InWord];
    load_fp8(words.vector(v, 4), weights);
    // Loads the inputs again, where g++ would keep them and spill sums.
    if constexpr (kRows * (kVectors + kFp8InWord) > kAccumulators) asm("" : "+r"(x));
#pragma GCC unroll 24
    for (int i = 0; i < kFp8InWord * kRows; ++i)
      accumulate(sum[i % kRows][v], splat(x[i % kRows * x_stride + i / kRows]), weights[i / kRows]);
  }
}

template <int kRows, int kPanels>
void multiply_tile(const Fp8Product& product, int first_row, int first_panel) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kAhead = 2;
  const LinearTask& task = product.task;
  const Tiles<kFp8Blocks> tiles = tiles_of<kFp8Blocks>(task).from_panel(first_panel);
  const ptrdiff_t x_stride = task.in.stride;
  const float* x = task.in.row<float>(first_row) + product.inputs.begin;
  const std::byte* words = tiles.words(product.inputs.begin);
  float* sums = product.sums + ptrdiff_t{first_row} * kTaskOutputs + ptrdiff_t{first_panel} * kPanel;
  for (int begin = product.inputs.begin, end = 0; begin < product.inputs.end; begin = end) {
    end = aligned_end(begin, kBlockInputs, product.inputs);
    const ptrdiff_t ahead = bytes_ahead<kFp8Blocks>(task, tiles.panel_bytes, begin, kAhead);
    prefetch_groups<kPanels>(task, tiles, begin);
    Vec sum[kRows][kVectors] = {};
#pragma GCC unroll 1
    for (int k = begin; k < end; k += kFp8InWord, x += kFp8InWord, words += kLine) {
      prefetch_panels<kFp8Blocks, kFp8InWord>(PanelPlaces<kPanels>(words + ahead, tiles.panel_bytes));
      add_fp8_word(sum, x, x_stride, PanelPlaces<kPanels>(words, tiles.panel_bytes));
    }
    asm("" : "+r"(sums));  // Or g++ keeps the totals in registers from block to block, and spills others.
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = load_fp8_scale(tiles, begin, v);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        float* total = sums + ptrdiff_t{row} * kTaskOutputs + ptrdiff_t{v} * kLanes;
        store(total, fma(sum[row][v], scale, load(total)));
      }
    }
  }
}

/// Writes some inputs of the task's panels as float32 panels, without their scales.
inline void widen_fp8(const LinearTask& task, Range inputs, float* to) {
  const Tiles<kFp8Blocks> all = tiles_of<kFp8Blocks>(task);
  for (int panel = 0; panel < task.outputs.size() / kPanel; ++panel) {
    const Tiles<kFp8Blocks> tiles = all.from_panel(panel);
    const std::byte* words = tiles.words(inputs.begin);
    prefetch_groups<1>(task, tiles, inputs.begin);
    for (int k = inputs.begin; k < inputs.end; k += kFp8InWord, words += kLine, to += ptrdiff_t{kFp8InWord} * kPanel) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        Vec weights[kFp8InWord];
        load_fp8(words + sizeof(uint32_t) * lane, weights);
        for (ptrdiff_t i = 0; i < kFp8InWord; ++i) store(to + i * kPanel + lane, weights[i]);
      }
    }
  }
}

/// Adds some inputs, which lie in one block of kWidenedInputs, through the dense product's tiles.
inline void add_widened_fp8(const LinearTask& task, Range inputs, float* sums) {
  const Tiles<kFp8Blocks> tiles = tiles_of<kFp8Blocks>(task);
  const int panels = task.outputs.size() / kPanel;
  const int row_tiles = ceil_div(task.in.count, kTileRows);
  const ptrdiff_t x_stride = task.in.stride;
  const ptrdiff_t column = task.column_of(inputs.begin);
  auto* widened = widening_scratch<float>(task);
  widen_fp8(task, inputs, widened);
  const ptrdiff_t ahead = bytes_ahead<kFp8Blocks>(task, tiles.panel_bytes, inputs.begin, kWidenedInputs / kBlockInputs);
  UpcomingBlock upcoming{{tiles.words(inputs.begin) + ahead, tiles.panel_bytes, ceil_div(kLine, row_tiles)}};
  alignas(kLine) float block_sums[kTileRows * kTaskOutputs];
  for (int tile = 0; tile < row_tiles; ++tile) {
    const Range rows = even_part(task.in.count, row_tiles, tile);
    const float* x = task.in.row<float>(rows.begin) + column;
    upcoming.inputs = x + rows.size() * x_stride;
    for (int begin = inputs.begin, end = 0; begin < inputs.end; begin = end) {
      end = aligned_end(begin, kBlockInputs, inputs);
      const ptrdiff_t done = begin - inputs.begin;
      multiply_rows(Product<float, 1, UpcomingBlock>{x + done, x_stride, widened + done * kPanel,
                                                     ptrdiff_t{inputs.size()} * kPanel, end - begin, block_sums,
                                                     kTaskOutputs, false, upcoming},
                    {0, rows.size()}, panels);
      upcoming.data += ptrdiff_t{(end - begin) / kGroup} * upcoming.group_bytes;
      upcoming.inputs += ptrdiff_t{end - begin} * kTileRows;
      for (int v = 0; v < panels * kPanelVectors; ++v) {
        const Vec scale = load_fp8_scale(tiles, begin, v);
        for (ptrdiff_t row = 0, at = ptrdiff_t{v} * kLanes; row < rows.size(); ++row, at += kTaskOutputs) {
          float* total = sums + ptrdiff_t{rows.begin} * kTaskOutputs + at;
          store(total, fma(load(block_sums + at), scale, load(total)));
        }
      }
    }
  }
}

/// Sums one leaf for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
inline void sum_leaf_of_fp8(const LinearTask& task, const Leaf& leaf, float* sums) {
  const int rows = task.in.count;
  std::memset(sums, 0, sizeof(float) * rows * kTaskOutputs);
  for (const Range& run : leaf.runs) {
    if (rows <= kTileRows) {
      multiply_rows(Fp8Product{task, run, sums}, {0, rows}, task.outputs.size() / kPanel);
      continue;
    }
    for (int begin = run.begin, end = 0; begin < run.end; begin = end) {
      end = aligned_end(begin, kWidenedInputs, run);
      add_widened_fp8(task, {begin, end}, sums);
    }
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
